"""Write a mask for each scan: `lowmem segment`."""

import argparse
import logging
from pathlib import Path

from torch.distributed import is_torchelastic_launched

from lowmem.cli.options import model_from
from lowmem.cli.outputs import mask_paths, scans_to_segment, structure_folders
from lowmem.devices.process_group import joined_group
from lowmem.errors import LowmemError
from lowmem.inference.clicks import BACKGROUND
from lowmem.inference.output import needs_layers, refuse_plain_file
from lowmem.inference.segment import segment
from lowmem.models.model import Model
from lowmem.models.networks import check_network
from lowmem.models.pipeline import Pipeline, load_pipeline, pipeline_file
from lowmem.reporting.preview import preview_path, write_preview
from lowmem.settings.schema import RunSettings
from lowmem.utils.atomic import remove_abandoned
from lowmem.utils.label_names import name_key
from lowmem.volumes.names import structure_files
from lowmem.volumes.search import FoundScan

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    with joined_group() as group:
        model = _model_or_pipeline(args)
        model = model.with_request({"device": group.take_device(_stages(model)[0].configured.device)})
        resumes = args.resume or group.size > 1 or is_torchelastic_launched()
        scans = scans_to_segment(args.scans, args.output, _stages(model)[0].run_settings().channels)
        settings = _stages(model)[-1].run_settings()
        masks = _outputs(scans, settings, args, may_exist=args.overwrite or resumes)
        done = {scan for scan, mask in masks.items() if not args.overwrite and _exists(mask, settings, args)}
        if len({tuple(names) for names in group.gather([mask.name for mask in masks.values()])}) > 1:
            raise LowmemError("The hosts see different scans. Give each the same folder.")
        if args.click and len(masks) > 1:
            raise LowmemError("--click names voxels of one scan. Give only that scan.")
        for stage in _stages(model):
            for network in stage.served().networks():  # A fault of the model is reported once, not for every scan.
                check_network(network)
        remove_abandoned(*{mask if args.per_structure else mask.parent for mask in masks.values()})
        # A mask that exists is complete. No rank may fail before all are done, or torchrun would end the others.
        share = group.shard(list(masks.items()))
        due = {scan: mask for scan, mask in share if scan not in done}
        counts = group.gather((len(share) - len(due), _segment_all(due, model, args)))
    skipped, failed = map(sum, zip(*counts, strict=True))
    if skipped and group.is_leader:
        print(f"Skipped {skipped} scan(s) that had a mask already.")
    if failed:
        raise LowmemError(f"{failed} of {len(masks)} scan(s) could not be segmented.")
    return 0


def _model_or_pipeline(args: argparse.Namespace) -> Model | Pipeline:
    if not pipeline_file(args.model, args.app.absolute()):
        return model_from(args)
    if args.chosen_weights:
        raise LowmemError(f"--weights is for one model, and {args.model} is a pipeline. Each stage has its own.")
    return load_pipeline(args.model, dict(args.set), args.app)


def _stages(model: Model | Pipeline) -> tuple[Model, ...]:
    return model.stages if isinstance(model, Pipeline) else (model,)


def _outputs(
    scans: list[FoundScan], settings: RunSettings, args: argparse.Namespace, may_exist: bool
) -> dict[Path, Path]:
    """Map each scan's path to its mask's file, or to the folder for its structures."""
    if args.per_structure:
        # A folder of scans that happens to hold only one is still a folder of scans.
        is_one_scan = len(args.scans) == len(scans) == 1 and bool(scans[0].summary or not args.scans[0].is_dir())
        return structure_folders(scans, args.output, _structures(settings, args), may_exist, is_one_scan)
    masks = mask_paths(scans, args.output, may_exist, needs_layers(settings))
    for mask in masks.values():
        refuse_plain_file(mask, settings)
    return masks


def _structures(settings: RunSettings, args: argparse.Namespace) -> list[str]:
    """List the labels that a mask can have."""
    if settings.is_class_agnostic and args.click:
        return list(dict.fromkeys(name for name, *_ in args.click if name_key(name) != BACKGROUND))
    return [settings.merged] if settings.merged else list(settings.mask_labels)


def _exists(mask: Path, settings: RunSettings, args: argparse.Namespace) -> bool:
    """Return whether a scan has its mask. A model that crops writes only the structures that it has found."""
    if not args.per_structure:
        return mask.exists()
    found = [file.exists() for file in structure_files(mask, _structures(settings, args)).values()]
    if any(found) and not all(found) and not settings.is_cropped:
        raise LowmemError(f"{mask} has files for only some of the structures. Add --overwrite, or move them away.")
    return any(found)


def _segment_all(masks: dict[Path, Path], model: Model | Pipeline, args: argparse.Namespace) -> int:
    """Write the mask of each scan, and return the number of scans that failed."""
    failed, labels = 0, {}
    clicks = {name: [voxel for label, *voxel in args.click if label == name] for name, *_ in args.click}
    options = {"declared_values": args.declared_values, "per_structure": args.per_structure}
    for scan, mask in masks.items():
        try:
            result = segment(scan, model, mask, roi=args.roi, clicks=clicks, **options)
        except LowmemError as error:
            logger.error("No mask for %s: %s", scan.name, error)
            failed += 1
            continue
        labels = result.labels
        print(f"{result.path} ({result.seconds:.1f} s)", flush=True)
        try:
            preview_path(mask).unlink(missing_ok=True)  # It would show the mask that has been replaced.
            if args.preview:
                print(write_preview(scan, result, _stages(model)[-1].configured))
        except (LowmemError, OSError) as error:
            logger.error("No preview for %s: %s", scan.name, error)
    if labels and not args.per_structure:
        print("Values:", ", ".join(f"{value} {name}" for name, value in labels.items()))
    return failed
