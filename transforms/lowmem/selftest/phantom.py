"""Make a CT phantom of any size: a body with ellipsoid organs and noise, on an anisotropic LPS grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry

REFERENCE_SHAPE = (512, 512, 500)
REFERENCE_SPACING_MM = (0.9766, 0.9766, 1.25)
AIR_HU, FAT_HU, NOISE_HU = -1000, -100, 12


@dataclass(frozen=True)
class Organ:
    """An organ is an ellipsoid. Its centre and radii are along L, P and S, where the scan runs from -1 to 1."""

    name: str
    hounsfield: int
    centre: tuple[float, float, float]
    radii: tuple[float, float, float]


ORGANS = (
    Organ("liver", 60, (-0.38, -0.12, 0.05), (0.30, 0.32, 0.34)),
    Organ("spleen", 180, (0.48, 0.12, 0.12), (0.19, 0.22, 0.24)),
    Organ("kidney_right", 320, (-0.32, 0.28, -0.52), (0.16, 0.16, 0.22)),
    Organ("vertebra", 800, (0.0, 0.42, 0.0), (0.12, 0.12, 0.85)),
    Organ("lung_right", -800, (-0.36, 0.0, 0.70), (0.24, 0.36, 0.24)),
    Organ("stomach", -350, (0.30, -0.32, 0.05), (0.18, 0.15, 0.22)),
    Organ("aorta", 480, (0.12, 0.14, 0.0), (0.07, 0.07, 0.80)),
    Organ("kidney_left", 320, (0.34, 0.28, -0.48), (0.16, 0.16, 0.22)),
    Organ("lung_left", -800, (0.44, 0.04, 0.70), (0.20, 0.34, 0.24)),
    Organ("heart", 240, (0.04, -0.26, 0.62), (0.16, 0.18, 0.20)),
    Organ("bladder", -10, (0.0, -0.26, -0.74), (0.18, 0.16, 0.16)),
    Organ("colon", -600, (0.0, -0.42, -0.38), (0.40, 0.09, 0.10)),
)


def write_phantom(
    scan: Path,
    label: Path | None,
    seed: int,
    shape: Sequence[int] = REFERENCE_SHAPE,
    spacing_mm: Sequence[float] = REFERENCE_SPACING_MM,
    organs: int = len(ORGANS),
) -> None:
    """Write an int16 scan and its label, one slice at a time. Organ `n` of `ORGANS` has the value `n + 1`."""
    voxel_to_world = np.diag([-spacing_mm[0], -spacing_mm[1], spacing_mm[2], 1.0])
    voxel_to_world[:3, 3] = -voxel_to_world[:3, :3] @ (np.array(shape) - 1) / 2
    geometry = Geometry(tuple(shape), voxel_to_world)
    left, back, up = ((np.arange(size) + 0.5) / size * 2 - 1 for size in shape)
    body = np.add.outer((left / 0.85) ** 2, (back / 0.7) ** 2) < 1

    random = np.random.default_rng(seed)
    centres = np.array([organ.centre for organ in ORGANS[:organs]]) + random.uniform(-0.04, 0.04, (organs, 3))
    radii = np.array([organ.radii for organ in ORGANS[:organs]]) * random.uniform(0.85, 1.1, (organs, 3))
    hounsfield = np.array([FAT_HU, *(organ.hounsfield for organ in ORGANS[:organs])]) + random.uniform(-8, 8)

    def label_slices() -> Iterator[np.ndarray]:
        for height in up:
            plane = np.zeros(body.shape, np.uint8)
            for value, (centre, radius) in enumerate(zip(centres, radii, strict=True), start=1):
                room = 1 - ((height - centre[2]) / radius[2]) ** 2
                if room > 0:
                    reach = np.add.outer(((left - centre[0]) / radius[0]) ** 2, ((back - centre[1]) / radius[1]) ** 2)
                    plane[(reach < room) & body] = value
            yield plane[..., None]

    def scan_slices() -> Iterator[np.ndarray]:
        for plane in label_slices():
            clean = np.where(body[..., None], hounsfield[plane], AIR_HU)
            yield np.rint(clean + NOISE_HU * random.standard_normal(plane.shape, np.float32))

    # The scan comes last, since its presence says that the case is whole.
    if label:
        write_volume(label, geometry, np.uint8, label_slices())
    write_volume(scan, geometry, np.int16, scan_slices())
