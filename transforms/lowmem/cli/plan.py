"""Show the memory that Run and Train would take: `lowmem plan`."""

import argparse
import json
import logging
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lowmem.autoconfig.choose import choose_settings, settings_as_text
from lowmem.autoconfig.fingerprint import Fingerprint
from lowmem.cli.options import model_from
from lowmem.data.case_channels import survey_for_training
from lowmem.data.cases import labelled_cases
from lowmem.data.dataset_labels import with_dataset_labels
from lowmem.data.survey import nothing_usable, read_header
from lowmem.devices.gpu import CONTEXT_BYTES, Gpu, NoGpuError, find_gpu
from lowmem.errors import LowmemError
from lowmem.inference.planning import RunPlanner, run_planner
from lowmem.inference.resident import loaded_sam
from lowmem.inference.scan_checks import check_scan
from lowmem.memory.budget import Budget, find_budget
from lowmem.memory.plan import STAGES, NoFitError, Planner
from lowmem.models.imported import UntrainedError
from lowmem.models.model import Model
from lowmem.models.sam import SamModel
from lowmem.models.served import Served
from lowmem.optimization.planning import TrainPlanner
from lowmem.preprocessing.grid import checked_shape, oriented_scan
from lowmem.settings.layers import as_text
from lowmem.settings.schema import ResourceSettings
from lowmem.training.preparation import settings_for_scans
from lowmem.utils.units import GIB, size_text
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.grouping import scans_for_model
from lowmem.volumes.scans import open_scan
from lowmem.volumes.search import scans_at

logger = logging.getLogger(__name__)

_TYPICAL_CT = Geometry((512, 512, 500), np.diag([0.98, 0.98, 1.25, 1]))


def run(args: argparse.Namespace) -> int:
    if isinstance(model := model_from(args), SamModel):
        return _plan_sam(model, args)
    labelled = {path: labelled_cases(path) for path in args.scans}
    model = with_dataset_labels([case for cases in labelled.values() for case in cases], model)
    served, model, untrainable = _imported(model) if model.serves_foreign_weights else (None, model, None)
    model, surveyed = survey_for_training(model, [case for cases in labelled.values() for case in cases])
    volumes = [case.header for case in surveyed if case.header]
    if surveyed and not volumes:
        raise nothing_usable({case.name: case.fault for case in surveyed})
    for case in (case for case in surveyed if not case.header):
        logger.warning("Skipping %s: %s", case.name, case.fault)
    settings = model.training_settings()
    found = [scan for path, cases in labelled.items() if not cases for scan in scans_at(path)]
    volumes += [read_header(scan.source(), settings) for scan in scans_for_model(found, settings)]
    scans = [volume.geometry for volume in volumes] or [_TYPICAL_CT]
    for_train = settings_for_scans(model, volumes)
    budget = _budget(for_train)
    # The labels and the voxels are not read, and they decide the intensity and how coarse the spacing may be.
    names = [name for name in model.to_choose() if name != "intensity"]
    for_train = choose_settings(for_train, names, Fingerprint.from_headers(scans), scans, budget)
    for_run = served.settings if served else model.run_settings() if model.weights_path() else for_train
    for volume in volumes:
        check_scan(volume, for_train)
        checked_shape(volume.path, *oriented_scan(volume.geometry, for_run))
    plans: dict[str, dict[str, Any]] = {
        "run": _describe(run_planner(served, scans, budget) if served else RunPlanner(for_run, scans, budget)),
        "train": {"fits": False, "refusal": untrainable}
        if untrainable
        else _describe(TrainPlanner(for_train, scans, budget, served=model.served_networks())),
    }
    plans["train"]["chosen"] = settings_as_text(for_train, [name for name in names if name != "workers"])
    return _show(plans, model, scans, budget, args.json)


def _plan_sam(model: SamModel, args: argparse.Namespace) -> int:
    """Only the weights say how large the network is, so they are downloaded if need be."""
    from lowmem.inference.sam.planning import SamPlanner  # It imports the package `sam2`.

    settings = model.run_settings()
    found = scans_for_model([scan for path in args.scans for scan in scans_at(path)], settings)
    scans = [open_scan(scan.source(), settings).geometry for scan in found] or [_TYPICAL_CT]
    planner = SamPlanner(model, loaded_sam(model), scans, budget := _budget(settings))
    run = _describe(planner) | {"roi_size": (1, planner.size, planner.size)}
    train = {"fits": False, "refusal": "SAM 2 cannot be trained here.", "chosen": {}}
    return _show({"run": run, "train": train}, model, scans, budget, args.json)


def _show(plans: dict[str, dict[str, Any]], model: Model, scans: list[Geometry], budget: Budget, as_json: bool) -> int:
    if as_json:
        print(json.dumps(plans, indent=1))
    else:
        shape = "x".join(map(str, scans[0].shape))
        scan = f"the largest of {len(scans)} scans" if len(scans) > 1 else f"{shape} voxels"
        on_gpu = f"{size_text(budget.gpu_bytes)} on the {budget.gpu.name}, " if budget.gpu else ""
        print(f"Model {model.name!r} on {scan}. Budget: {on_gpu}{size_text(budget.ram_bytes)} of RAM.")
        if chosen := plans["train"]["chosen"]:
            print("By the headers, Train would choose the following. Thin labels would make the spacing finer.")
            print("\n".join(f"  {name}: {text}" for name, text in chosen.items()))
        for name, plan in plans.items():
            print(f"\n{_table(name.title(), plan) if 'stages' in plan else plan['refusal']}")
    if refusals := [plan["refusal"] for plan in plans.values() if "stages" in plan and not plan["fits"]]:
        raise LowmemError("\n".join(refusals))
    return 0


def _imported(model: Model) -> tuple[Served, Model, str | None]:
    """Return what an imported model serves, its network for Train, and the reason if Train has none.

    Only its files say what its networks are, so they are downloaded if need be.
    """
    try:
        single = model.for_training()
    except LowmemError as error:
        return model.served(), model, str(error)
    with suppress(UntrainedError):  # Such a model will run as the network that Train starts from.
        return model.served(), single, None
    return single.served(), single, None


def _budget(settings: ResourceSettings) -> Budget:
    """Return this machine's budget, with an imagined GPU if the settings ask for a GPU and there is none."""
    wants_gpu = settings.device.startswith("cuda") or (settings.device == "auto" and settings.gpu_budget)
    try:
        if (gpu := find_gpu(settings.device)) or not wants_gpu:
            return find_budget(settings, gpu, gpu.free_bytes() if gpu else 0)
    except NoGpuError:
        if not wants_gpu:
            raise
    # The imagined GPU has any precision that is asked for. Under `auto` it has only fp32.
    capability = (6, 1) if settings.precision == "auto" else (8, 0)
    name, size = ("imagined GPU", 2**50) if settings.gpu_budget else ("imagined 8 GiB GPU", 8 * GIB)
    return find_budget(settings, Gpu(torch.device("cuda"), name, capability, size, ""), size - CONTEXT_BYTES)


def _describe(planner: Planner) -> dict[str, Any]:
    """Return a job's plan as JSON. A job that does not fit is shown with its smallest plan."""
    try:
        plan, refusal = planner.choose(), None
    except NoFitError as error:
        plan, refusal = error.smallest, str(error)
    budget, placement = planner.budget, plan.placement
    return {
        "fits": refusal is None,
        "refusal": refusal,
        "gpu_bytes": plan.gpu_bytes,
        "gpu_bytes_with_margin": plan.gpu_bytes_with_margin,
        "ram_bytes": plan.ram_bytes,
        "gpu_budget": budget.gpu_bytes if budget.gpu else None,
        "ram_budget": budget.ram_bytes,
        "gpu": {stage: plan.gpu.get(stage, 0) for stage in STAGES},
        "ram": {stage: plan.ram.get(stage, 0) for stage in STAGES},
        "roi_size": planner.settings.roi_size,
        "stages": planner.stages(placement),
        "batch": placement.batch,
        "precision": placement.precision,
        "backend": placement.backend,
        "checkpointing": placement.checkpointing,
        "notes": plan.notes,
    }


def _table(title: str, plan: dict[str, Any]) -> str:
    rows = [(stage, plan["gpu"][stage], plan["ram"][stage]) for stage in STAGES]
    rows += [("peak", plan["gpu_bytes"], plan["ram_bytes"]), ("with margin", plan["gpu_bytes_with_margin"], 0)]
    lines = [f"{title:<14}{'GPU':>10}{'RAM':>10}"]
    for name, *sizes in rows:
        if any(sizes):
            lines.append(f"  {name:<12}" + "".join(f"{size_text(size) if size else '-':>10}" for size in sizes))
    how = f"{as_text(plan['roi_size'])} voxels, {plan['batch']} at a time, {plan['precision']}"
    how += ", checkpointing" if plan["checkpointing"] else ""
    lines.append(f"  {how}" if plan["fits"] else f"  {how}: DOES NOT FIT")
    lines.append("  " + ", ".join(f"{stage} on {device}" for stage, device in plan["stages"].items()))
    return "\n".join([*lines, *(f"  {note}" for note in plan["notes"])])
