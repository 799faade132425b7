"""`lowmem segment`."""

import argparse
import logging
from pathlib import Path

from torch.distributed import is_torchelastic_launched

from lowmem.cli.options import add_model_options, make_command, model_from, pipeline_from
from lowmem.cli.outputs import mask_paths, scans_to_segment
from lowmem.devices.process_group import joined_group
from lowmem.errors import LowmemError
from lowmem.inference.predict import load_network
from lowmem.inference.segment import segment
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline, pipeline_file
from lowmem.reporting.preview import preview_path, write_preview
from lowmem.utils.atomic import remove_abandoned

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    make_command(parser, run)
    parser.add_argument(
        "scans",
        nargs="+",
        type=Path,
        metavar="SCAN",
        help="NIfTI, Analyze, NRRD or MetaImage files, or folders with such files or with DICOM at any depth",
    )
    add_model_options(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="a folder, or for one scan a .nii.gz, .nii, .nrrd or .seg.nrrd file",
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace masks that exist")
    existing.add_argument("--resume", action="store_true", help="skip scans that have a mask, as torchrun does unasked")
    parser.add_argument("--preview", action="store_true", help="write three planes of each mask as NAME.preview.png")
    parser.add_argument(
        "--roi",
        nargs=6,
        type=int,
        metavar=("I0", "I1", "J0", "J1", "K0", "K1"),
        help="segment only this box of the file's voxels, up to but without I1, J1 and K1",
    )
    parser.add_argument(
        "--click",
        nargs=4,
        action="append",
        default=[],
        metavar=("LABEL", "I", "J", "K"),
        help="for a model that takes clicks: a voxel of that label, or of the background",
    )
    parser.add_argument(
        "--contiguous", action="store_true", help="number the labels from 1, not with the values declared in 'labels'"
    )


def run(args: argparse.Namespace) -> int:
    with joined_group() as group:
        is_pipeline = pipeline_file(args.model, args.app.absolute())
        model = pipeline_from(args) if is_pipeline else model_from(args)
        model = model.with_request({"device": group.take_device(_stages(model)[0].configured.device)})
        resumes = args.resume or group.size > 1 or is_torchelastic_launched()
        scans = scans_to_segment(args.scans, args.output, _stages(model)[0].run_settings().channels)
        masks = mask_paths(scans, args.output, args.overwrite or resumes)
        if len({tuple(names) for names in group.gather([mask.name for mask in masks.values()])}) > 1:
            raise LowmemError("The hosts see different scans. Give each the same folder.")
        if args.click and len(masks) > 1:
            raise LowmemError("--click names voxels of one scan. Give only that scan.")
        for stage in _stages(model):
            load_network(stage.served())  # a fault of the model is reported once, not for every scan
        remove_abandoned(*{mask.parent for mask in masks.values()})
        # A mask is whole once it is there. No rank may fail before all are done, or torchrun would end the others.
        own = group.shard(list(masks.items()))
        due = {scan: mask for scan, mask in own if args.overwrite or not mask.exists()}
        counts = group.gather((len(own) - len(due), _segment_all(due, model, args)))
    skipped, failed = map(sum, zip(*counts, strict=True))
    if skipped and group.is_leader:
        print(f"Skipped {skipped} scan(s) that had a mask already.")
    if failed:
        raise LowmemError(f"{failed} of {len(masks)} scan(s) could not be segmented.")
    return 0


def _stages(model: Model | Pipeline) -> tuple[Model, ...]:
    return model.stages if isinstance(model, Pipeline) else (model,)


def _segment_all(masks: dict[Path, Path], model: Model | Pipeline, args: argparse.Namespace) -> int:
    """Return how many have failed."""
    failed, labels = 0, {}
    clicks = {name: [voxel for own, *voxel in args.click if own == name] for name, *_ in args.click}
    for scan, mask in masks.items():
        try:
            result = segment(scan, model, mask, declared_values=not args.contiguous, roi=args.roi, clicks=clicks)
        except LowmemError as error:
            logger.error("No mask for %s: %s", scan.name, error)
            failed += 1
            continue
        labels = result.labels
        print(f"{result.path} ({result.seconds:.1f} s)", flush=True)
        try:
            preview_path(mask).unlink(missing_ok=True)  # it would show the mask that has been replaced
            if args.preview:
                print(write_preview(scan, result, _stages(model)[-1].configured))
        except (LowmemError, OSError) as error:
            logger.error("No preview for %s: %s", scan.name, error)
    if labels:
        print("Values:", ", ".join(f"{value} {name}" for name, value in labels.items()))
    return failed
