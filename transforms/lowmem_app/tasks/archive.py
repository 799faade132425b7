"""Choose the next sample from an archive, and run a model on one of its series."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from monailabel.interfaces.tasks.strategy import Strategy

from lowmem import LowmemError
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume
from lowmem_app.datastore.archive_queries import UnusableScanError
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.tasks.clicks import click_keys
from lowmem_app.tasks.options import wants_compression

logger = logging.getLogger(__name__)


class CheckedInArchive(Strategy):
    """This asks `strategy` again while it offers a series that has just been labelled or deleted, or is no volume."""

    def __init__(self, strategy: Strategy) -> None:
        super().__init__(strategy.description)
        self._strategy = strategy

    def __call__(self, request: dict[str, Any], datastore: ArchiveStudies) -> dict[str, Any] | None:
        while (sample := self._strategy(request, datastore)) and (series := datastore.known_series(sample["id"])):
            if not datastore.index.look_up(series.uid):
                datastore.refuse(series, "The archive no longer has this series.")
                continue
            datastore.index.refresh_study(series.study.uid)
            if datastore.index.labels_of(series.uid):
                continue
            try:
                datastore.require(series.uid)
            except UnusableScanError as error:
                logger.warning("Next Sample passes over a series. %s", error)
            else:
                break
        return sample


def infer_in_archive(task: Any, request: dict[str, Any], archive: ArchiveStudies) -> dict[str, Any]:
    """Run on the series itself, as Train reads it. Its NIfTI copy lacks the modality, and the units of a PET."""
    tag = request.get("label_tag") or "original"
    if request.get("save_label") and tag == FINAL:
        raise LowmemError(
            "A model's mask cannot be saved with the tag 'final', since the archive would keep it as a person's label. "
            "Use another label_tag, or Submit the mask once you have checked it."
        )
    scan = archive.require(str(request.get("image")))
    request = request | {"image": str(scan.path), "description": task.description}
    volume = open_volume(scan.path)
    is_nifti = archive.converts and not volume.geometry.is_sheared
    if is_nifti and not request.get("result_extension") and "painted" not in (task.config() or {}):
        request["result_extension"] = ".nii.gz"  # the format of the scan, as clients know it
    is_ohif = request.get("result_extension") == ".nrrd" and not wants_compression(request)
    planes = _planes_of_slices(volume) if is_ohif else []
    mask, reply = task(request | _clicks_in_planes(request, planes))
    label = mask
    if request.get("save_label"):
        label = archive.save_label(scan.id, mask, tag, {"model": request["model"], "params": reply})
    if planes:
        _keep_planes(Path(mask), planes)
    return {"label": label, "tag": "original", "file": mask, "params": reply}


def _planes_of_slices(scan: Volume) -> list[int]:
    """Return the mask's plane for each slice if those are unevenly spaced, or else an empty list.

    OHIF ignores a mask's geometry. It lays the nth plane on the nth slice, and its clicks count slices too.
    """
    return [round(place) for place in scan.series.slices] if scan.series else []


def _clicks_in_planes(request: Mapping[str, Any], planes: list[int]) -> dict[str, Any]:
    def moved(point: list[Any]) -> list[Any]:
        is_on_a_slice = len(point) == 3 and point[2] in range(len(planes))
        return [*point[:2], planes[int(point[2])]] if is_on_a_slice else point  # Run refuses an ill-formed one.

    return {key: list(map(moved, request[key])) for key in click_keys(request)}


def _keep_planes(path: Path, planes: list[int]) -> None:
    """Rewrite a mask with one plane for each slice. Its header then states the slices' mean distance."""
    mask, times = open_volume(path), Counter(planes)
    *sides, depth = mask.geometry.shape
    matrix = mask.geometry.voxel_to_world @ np.diag([1, 1, (depth - 1) / (len(planes) - 1), 1])
    slabs = (slab for _, plane, slab in mask.read_slabs([1] * depth) for _ in range(times[plane]))
    write_volume(path, Geometry((*sides, len(planes)), matrix), mask.dtype, slabs, compress=False)
