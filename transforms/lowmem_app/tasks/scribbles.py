"""Segment from a box or scribbles with MONAI Label's graph cuts, which get a coarse crop and not the whole scan."""

import math
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from pydantic import BaseModel, Field, ValidationError

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.ground_truth import read_ground_truth
from lowmem.inference.roi import roi_box
from lowmem.inference.scribbles import BACKGROUND, FOREGROUND, REACH_MM, ScribbleInput
from lowmem.memory.budget import find_budget
from lowmem.settings.schema import ResourceSettings
from lowmem.utils.units import size_text
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from lowmem_app.datastore.uploads import require_one_file
from lowmem_app.tasks.options import mask_path, wants_compression
from lowmem_app.utils.temp_files import temp_folder

HISTOGRAM, MIXTURE = "Histogram+GraphCut", "GMM+GraphCut"
_IN_PLANE_MM, _THROUGH_MM = 2.5, 5.0
_BYTES_PER_COARSE_VOXEL = 400  # for a node of the graph with its six arcs, and the stock tasks' arrays
_MARKS = {"background_scribbles": BACKGROUND, "foreground_scribbles": FOREGROUND}
_Weight = Annotated[float, Field(gt=0, le=1e6)]


class _HistogramOptions(BaseModel):
    lamda: _Weight = 1.0
    sigma: _Weight = 0.1
    num_bins: Annotated[int, Field(ge=2, le=4096)] = 64


class _MixtureOptions(BaseModel):
    lamda: _Weight = 5.0
    sigma: _Weight = 0.5
    num_mixtures: Annotated[int, Field(ge=1, le=64)] = 20


class _Segment(BaseModel):
    name: str
    id: int


class _Segments(BaseModel):
    label_info: list[_Segment] = []


def graph_cuts(settings: ResourceSettings) -> dict[str, "GraphCut"]:
    """Return the scribbles tasks that can run on this machine. They take their cache and budget from `settings`."""
    tasks = {HISTOGRAM: GraphCut("HistogramBasedGraphCut", _HistogramOptions, settings)}
    if torch.cuda.is_available():
        from torch.utils.cpp_extension import CUDA_HOME

        if CUDA_HOME is not None:  # MONAI's Gaussian mixture is an extension that is compiled on first use
            tasks[MIXTURE] = GraphCut("GMMBasedGraphCut", _MixtureOptions, settings)
    return tasks


class GraphCut(InferTask):
    """This task crops and resamples the scan, calls MONAI Label's `stock_class`, and restores its mask."""

    def __init__(self, stock_class: str, options: type[BaseModel], settings: ResourceSettings) -> None:
        description = "One organ in a CT, from a box or from scribbles"
        super().__init__(InferType.SCRIBBLES, None, 3, description, options().model_dump())
        self._stock_class, self._options, self._settings = stock_class, options, settings

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        start, settings = time.monotonic(), self._settings
        if not request.get("label"):
            raise LowmemError("Send the scribbles as the file 'label'. With a box, it may be empty.")
        try:
            options, segments = self._options.model_validate(request), _Segments.model_validate(request).label_info
        except ValidationError as error:
            fault = error.errors()[0]
            raise LowmemError(f"{fault['loc'][0]} cannot be {fault['input']!r}: {fault['msg']}.") from error
        case = Case("scribbles", Path(request["image"]), Path(request["label"]))
        require_one_file(case.label)
        volume, output = open_volume(case.scan), mask_path(case.scan, request)
        if volume.channels > 1:
            raise LowmemError(f"{case.scan.name} has {volume.channels} channels. Scribbles need a scan with one.")
        box = roi_box(request["roi"], volume) if request.get("roi") else None
        named = {each.id: _MARKS[each.name] for each in segments if each.name in _MARKS}
        marks = named if segments else {mark: mark for mark in _MARKS.values()}
        spacing = tuple(_THROUGH_MM if axis == volume.geometry.slab_axis else _IN_PLANE_MM for axis in range(3))

        with Cache(settings.cache_dir, settings.cache_limit) as cache:
            scan, label = cache.scan_of(volume), read_ground_truth(case, volume, {}, cache).label
            scribbled = ScribbleInput.of(scan, label, marks, box, spacing)
            _require_ram(scribbled, settings)
            mask = self._cut(scribbled, spacing, options)
            scribbled.write(mask, volume, output, compress=wants_compression(request))
        warnings = list(scan.notes)
        if box is None and scribbled.is_cut_short(mask):
            warnings.append(f"The mask is cut off {REACH_MM} mm from the scribbles. Scribble farther, or draw a box.")
        return str(output), {"latencies": {"total": round(time.monotonic() - start, 2)}, "warnings": warnings}

    def _cut(self, scribbled: ScribbleInput, spacing_mm: tuple[float, ...], options: BaseModel) -> np.ndarray:
        """Return the (I, J, K) mask on the coarse grid. MONAI Label's tasks read their input from files."""
        from monailabel.scribbles import infer  # it loads libraries that nothing else here needs

        task = getattr(infer, self._stock_class)(pix_dim=spacing_mm, **options.model_dump())
        request: dict[str, Any] = {"device": "cpu", "skip_writer": "true", "logging": "WARNING"}
        with tempfile.TemporaryDirectory(dir=temp_folder()) as folder:
            for key, voxels in (("label", scribbled.coarse_marks()), ("image", scribbled.image())):
                request[key] = str(path := Path(folder) / f"{key}.nii")
                write_volume(path, Geometry(voxels.shape, np.diag([*spacing_mm, 1])), voxels.dtype, [voxels])
            _, result = task(request)
        return np.asarray(result["pred"]).reshape(voxels.shape) > 0


def _require_ram(scribbled: ScribbleInput, settings: ResourceSettings) -> None:
    needed = _BYTES_PER_COARSE_VOXEL * math.prod(map(len, scribbled.region))
    if needed > (room := find_budget(settings, None, 0).ram_bytes):
        sizes = f"needs {size_text(needed)} of RAM, and there is room for {size_text(int(room))}"
        raise LowmemError(f"A graph cut of this size {sizes}. Draw a smaller box, or raise 'ram_budget'.")
