"""Check the arguments of `lowmem.segment`, and hand them to a model or a pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lowmem.cache.store import Cache
from lowmem.inference.clicks import named_clicks
from lowmem.inference.formats import asked_format, format_of
from lowmem.inference.input_modes import input_mode
from lowmem.inference.output import refuse_overwriting
from lowmem.inference.pipeline import run_pipeline
from lowmem.inference.request import Request
from lowmem.inference.roi import roi_box
from lowmem.inference.run import Segmentation as Segmentation
from lowmem.inference.run import run_model
from lowmem.inference.scan_checks import check_scan
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline, stages_of
from lowmem.models.sam import SamModel
from lowmem.preprocessing.model_input import ModelInput
from lowmem.volumes.scans import open_scan
from lowmem.volumes.volume import Volume


def segment(
    scan: str | Path | Mapping[str, str | Path],
    model: Model | Pipeline,
    output: str | Path,
    *,
    declared_values: bool | None = None,
    roi: Sequence[float] | None = None,
    clicks: Mapping[str, Sequence[Sequence[float]]] | None = None,
    compress: bool = True,
    per_structure: bool = False,
    format: str | None = None,
) -> Segmentation:
    """Write the mask of `scan` to `output`, on the scan's grid, in the format that its name calls for.

    `scan` is a NIfTI, Analyze, NRRD, MetaImage or multi-frame DICOM file, or a folder with one DICOM series at any
    depth. For a folder with several, the error lists a path for each. For a model with several channels, it may also
    map each channel's name to its path.
    Labels are numbered from 1 in the model's order, or with `declared_values` as in its setting `labels`.
    Where the two differ and `declared_values` is not given, the result's notes say so.
    With `roi`, the voxel indices `[i0, i1, j0, j1, k0, k1]`, only that box is segmented and the rest is background.
    `clicks` are `[i, j, k]` voxel indices under the names of labels or `background`. The mask of a model that crops
    around them has only the labels that are named there. For SAM 2, `roi` is a box around the object, and may
    be flat, as in `[i0, i1, j0, j1, k, k]`.
    Without `compress`, a NRRD mask is raw. A .seg.nrrd mask has the names of the labels. Labels that overlap
    need one, or `per_structure`. With that, `output` is a folder, which gets a file NAME.nii.gz of 0 and 1 for each.
    A .dcm file is a DICOM SEG or, with `format="rtstruct"`, an RTSTRUCT. Both need a DICOM scan.
    A file at `output` is replaced, once the new one is whole.
    """
    volume = open_scan(scan, stages_of(model)[0].run_settings())
    format = asked_format(format, per_structure)
    request = make_request(volume, model, Path(output), format, declared_values, roi, clicks)
    return run_request(volume, model, replace(request, compress=compress))


def make_request(
    volume: Volume,
    model: Model | Pipeline,
    output: Path,
    format: str | None,
    declared_values: bool | None,
    roi: Sequence[float] | None,
    clicks: Mapping[str, Sequence[Sequence[float]]] | None,
) -> Request:
    format = format_of(output, format)
    refuse_overwriting(volume, [output])
    box = None if roi is None else roi_box(roi, volume, may_be_flat=isinstance(model, SamModel))
    return Request(output, box, named_clicks(clicks or {}, volume), declared_values, format=format)


def run_request(volume: Volume, model: Model | Pipeline, request: Request) -> Segmentation:
    if isinstance(model, SamModel):
        from lowmem.inference.sam.run import run_sam  # It imports the package `sam2`, which no other model needs.

        return run_sam(volume, model, request)
    return run_pipeline(volume, model, request) if isinstance(model, Pipeline) else run_model(volume, model, request)


def prepare(scan: Path, model: Model) -> None:
    """Do ahead of time what a Run on `scan` starts with: cache it, measure its intensities, and perhaps resize it."""
    volume = open_scan(scan, settings := model.run_settings())
    check_scan(volume, settings)
    with Cache(settings.cache_dir, settings.cache_limit) as cache:
        input_mode(settings).prepare(ModelInput.of(cache.scan_of(volume), settings))
