"""Fill a studies folder with CT phantoms."""

from collections.abc import Sequence
from pathlib import Path

from lowmem.selftest.phantom import ORGANS, REFERENCE_SHAPE, REFERENCE_SPACING_MM, write_phantom


def write_studies(
    folder: Path,
    labelled: int,
    unlabelled: int = 0,
    shape: Sequence[int] = REFERENCE_SHAPE,
    spacing_mm: Sequence[float] = REFERENCE_SPACING_MM,
    organs: int = len(ORGANS),
    first_seed: int = 0,
) -> list[str]:
    """Fill a MONAI Label studies folder, leaving the cases that it has alone. Return the organs' names."""
    for number in range(labelled + unlabelled):
        name = f"phantom_{first_seed + number:03d}.nii.gz"
        scan, label = folder / name, folder / "labels" / "final" / name
        if not scan.exists():
            wants_label = number < labelled and not label.exists()
            write_phantom(scan, label if wants_label else None, first_seed + number, shape, spacing_mm, organs)
    return [organ.name for organ in ORGANS[:organs]]
