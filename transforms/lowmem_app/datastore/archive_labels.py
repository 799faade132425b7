"""Turn a submitted label into a DICOM segmentation, and a DICOM segmentation into a file that Slicer reads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.data.case import Case
from lowmem.data.ground_truth import read_ground_truth
from lowmem.data.submissions import Submission
from lowmem.dicom_output.seg import write_seg
from lowmem.dicom_output.source import source_series
from lowmem.postprocessing.structures import StructureMasks
from lowmem.preprocessing.orientation import Orientation, Reoriented
from lowmem.utils.label_names import name_key
from lowmem.utils.text import list_text
from lowmem.volumes.files import open_label, write_volume
from lowmem.volumes.geometry import tiles
from lowmem.volumes.labels import is_anatomy
from lowmem.volumes.limits import slices_at_once
from lowmem.volumes.volume import Volume
from lowmem_app.datastore.archive_index import PROGRAM

_SLICES = 16
Declared = Sequence[Mapping[str, int]]  # each served model's labels, with their values


def write_submit_as_seg(
    target: Path,
    label: Path,
    info: Mapping[str, Any],
    scan: Volume,
    declared: Declared,
    replaces: Mapping[str, str],
    cache: Cache,
) -> list[str]:
    """Write the segments under the names that Train would read from `label` and its `info`, and return any warnings."""
    source, accepted = source_series(scan), info.get("accepted_in_review")
    model = str(accepted.get("model") or "") if isinstance(accepted, Mapping) else ""  # It has drawn all of the label.
    case = Case(label.name, scan.path, label, _names_by_value(label, info, scan, declared, cache))
    with _structures(case, scan, cache) as (names, masks, notes):
        notes += write_seg(target, source, masks, names, model, submitted_in=PROGRAM, replaces=replaces)
    return [*notes, *source.notes]


def write_seg_as_nrrd(target: Path, files: Sequence[Path], scan: Volume, cache: Cache) -> list[str]:
    """Write SEG files as one .seg.nrrd on the scan's grid, and return the names of its values 1, 2, 3..."""
    case = Case(target.name, scan.path, files[0], more_labels=tuple(files[1:]))
    with _structures(case, scan, cache) as (names, masks, _):
        layers, dtype = masks.in_layers(range(1, len(names) + 1)), np.min_scalar_type(len(names))
        write_volume(
            target,
            scan.geometry,
            dtype,
            masks.layered_slabs([{number: number for number in layer} for layer in layers], dtype),
            segments={name: number for number, name in enumerate(names, start=1)},
            layers={names[number - 1]: place for place, layer in enumerate(layers) for number in layer},
        )
    return names


def write_raw_label(target: Path, raw: Path, scan: Volume) -> None:
    """Give the scan's grid to a .bin file, which is a byte for each voxel in the scan's order."""
    columns, rows, depth = scan.geometry.shape
    if (size := raw.stat().st_size) != columns * rows * depth:
        raise LowmemError(f"A .bin label needs a byte for each of the {columns}×{rows}×{depth} voxels, not {size:,}.")
    with raw.open("rb") as file:
        planes = (np.fromfile(file, np.uint8, columns * rows).reshape(1, rows, columns).T for _ in range(depth))
        write_volume(target, scan.geometry, np.uint8, planes)


def _names_by_value(
    path: Path, info: Mapping[str, Any], scan: Volume, declared: Declared, cache: Cache
) -> dict[int, str]:
    """Name the values of a file that names none itself. An archive keeps a label for good, so none is guessed."""
    if open_label(path, scan=scan).segment_names:
        return {}
    segments = cache.label(path, scan=scan).label_counts.segment_sizes()
    values = {value for _, value in segments}
    names = Submission.from_info(info).names_of(values, path) or _agreed_names(declared)
    if not any(channel for channel, _ in segments) and (unnamed := sorted(values - names.keys())):
        raise LowmemError(
            f"Nothing names the label's value(s) {list_text(list(map(str, unnamed)))}. List the name of each value "
            "from 1 in label_info, or send a .seg.nrrd file."
        )
    return {value: name if name.strip() else f"Segment_{value}" for value, name in names.items()}


def _agreed_names(declared: Declared) -> dict[int, str]:
    """Return the name of each value that the models do not declare differently."""
    names: dict[int, list[str]] = {}
    for name, value in (pair for labels in declared for pair in labels.items()):
        names.setdefault(value, []).append(name)
    return {value: own[0] for value, own in sorted(names.items()) if len(_distinct(own)) == 1}


def _distinct(names: Iterable[str]) -> list[str]:
    by_key: dict[str, str] = {}
    for name in names:
        by_key.setdefault(name_key(name), name)
    return list(by_key.values())


@contextmanager
def _structures(case: Case, scan: Volume, cache: Cache) -> Iterator[tuple[list[str], StructureMasks, list[str]]]:
    """Yield the names of a label's segments, their masks on the scan's grid, and any warnings.

    Segments of one name are joined, as in Train. Slicer's background and scribbles are left out.
    """
    stated = open_label(case.label, None, scan, case.more_labels).segment_names or case.names
    if not (names := _distinct(filter(is_anatomy, stated.values()))):
        raise LowmemError("The label has no segment. For a scan without any structure, submit an empty segment.")
    numbers = {name: number for number, name in enumerate(names, start=1)}
    truth = read_ground_truth(case, scan, numbers, cache, may_overlap=True)
    # Where segments overlap, a code has several classes. The nth table has the nth class of each code.
    depth = max((len(truth.classes_of(code)) for code in truth.class_of), default=0)
    tables = np.zeros((depth, max(truth.label.voxel_counts, default=0) + 1), np.uint16)
    for code in truth.class_of:
        classes = truth.classes_of(code)
        tables[: len(classes), code] = classes
    shape, codes = scan.geometry.shape, Reoriented(truth.label, Orientation.of(scan.geometry, "file"))
    with StructureMasks(shape, cache.root) as masks:
        for box in tiles(shape, (*shape[:2], slices_at_once(shape, _SLICES))):
            if (slab := codes.read(box)).any():
                for table in tables:
                    masks.add((0, 0, box[2].start), table[slab], {number: number for number in numbers.values()})
        yield names, masks, list(truth.notes)
