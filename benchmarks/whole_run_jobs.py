"""Define the jobs of benchmarks.whole_run: the scan, the model, and how each program is started."""

import os
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks import apps
from benchmarks.measurement import Measurement, measure_command, measure_server, on_python_path
from benchmarks.peers import launch
from benchmarks.server import Server
from benchmarks.totalsegmentator_runs import at_home
from benchmarks.whole_run_inputs import COARSE, FAST, FIVE, NNUNET, NNUNET_DATASET, ORGANS, SEGRESNET, Inputs

OUR_PASS = "lowmem.sliding_window.predictors:TorchPredictor.__call__"
_UNET_PASS = "dynamic_network_architectures.architectures.unet:PlainConvUNet.forward"
_SEGRESNET_PASS = "monai.networks.nets.segresnet:SegResNet.forward"


@dataclass(frozen=True)
class Run:
    """A program segments `scan` with `model`, and writes `mask`, whose folder is empty until then."""

    model: Path
    scan: Path
    mask: Path
    cap_gib: float


@dataclass(frozen=True)
class Job:
    """A job is a row of the table. The targets are the ratios to its first peer, by default and with speed=fast."""

    title: str
    shape: str  # the key of its network in `Inputs.shapes`
    is_shortened: bool
    prepare: Callable[[Inputs], Path]
    peers: Mapping[str, Callable[[Run], Measurement]]
    peer_pass: str
    ours: Callable[..., Measurement]  # It takes a `Run` and `settings`.
    targets: tuple[float, float]


def _totalsegmentator(run: Run, flags: Sequence[str]) -> Measurement:
    command = [sys.executable, "-m", "benchmarks.totalsegmentator_runs", run.model, "-i", run.scan, "-o", run.mask]
    with on_python_path(launch.ROOT):
        return measure_command([*command, "--ml", "--device", "cpu", *flags], run.cap_gib)


def _nnunet(run: Run) -> Measurement:
    command = [Path(sysconfig.get_path("scripts"), "nnUNetv2_predict"), "-i", run.scan.parent, "-o", run.mask.parent]
    command_line = [*command, "-d", NNUNET_DATASET, "-c", "3d_fullres", "-f", "0", "-device", "cpu"]
    with patch.dict(os.environ, nnUNet_results=str(run.model)):
        measured = measure_command(command_line, run.cap_gib)
    if not measured.capped:
        run.mask.with_name(run.scan.name.replace("_0000", "")).rename(run.mask)
    return measured


def _segment(run: Run, settings: Mapping[str, str], model: object) -> Measurement:
    stated = {"device": "cpu", "cache_dir": run.mask.with_name("cache"), **settings}
    flags = [word for key, value in stated.items() for word in ("--set", f"{key}={value}")]
    command = [sys.executable, "-m", "lowmem", "segment", run.scan, "--model", model, "-o", run.mask, *flags]
    return measure_command(command, run.cap_gib)


def _our_totalsegmentator(run: Run, settings: Mapping[str, str], task: str, **own: str) -> Measurement:
    with at_home(run.model):
        return _segment(run, {**own, "use_pretrained_model": "false", **settings}, task)


def _served(run: Run, start: Callable[[Path, Path], AbstractContextManager[Server]]) -> Measurement:
    def work(server: Server) -> Path:
        return apps.run(server, run.scan.name.removesuffix(".nii.gz"), ".nii.gz").replace(run.mask)

    with start(run.model, run.scan.parent) as server:
        return measure_server(server, run.cap_gib, work)


def _konfai(run: Run) -> Measurement:
    launch.install()
    return launch.measure("konfai_run", run.model, run.scan, run.mask, run.cap_gib)


JOBS = {
    "five": Job(
        "TotalSegmentator's five networks",
        FIVE,
        is_shortened=True,
        prepare=lambda inputs: inputs.totalsegmentator(COARSE, FIVE),
        peers={"TotalSegmentator": partial(_totalsegmentator, flags=[])},
        peer_pass=_UNET_PASS,
        ours=partial(_our_totalsegmentator, task=FIVE),
        targets=(2.5, 8),
    ),
    "3mm": Job(
        "TotalSegmentator's 3 mm network",
        FAST,
        is_shortened=False,
        prepare=lambda inputs: inputs.totalsegmentator(COARSE, FAST),
        peers={"TotalSegmentator": partial(_totalsegmentator, flags=["--fast"])},
        peer_pass=_UNET_PASS,
        ours=partial(_our_totalsegmentator, task=FAST),
        targets=(2.5, 4),
    ),
    "organs": Job(
        "Liver and spleen alone",
        FIVE,
        is_shortened=False,
        prepare=lambda inputs: inputs.totalsegmentator(COARSE, FIVE),
        peers={"TotalSegmentator": partial(_totalsegmentator, flags=["--roi_subset", *ORGANS])},
        peer_pass=_UNET_PASS,
        ours=partial(_our_totalsegmentator, task=FIVE, structures=",".join(ORGANS)),
        targets=(2.5, 5),
    ),
    "nnunet": Job(
        "An nnU-Net folder with one fold",
        NNUNET,
        is_shortened=True,
        prepare=Inputs.nnunet,
        peers={"nnUNetv2_predict": _nnunet},
        peer_pass=_UNET_PASS,
        ours=lambda run, settings: _segment(run, settings, run.model / NNUNET_DATASET),
        targets=(2.5, 8),
    ),
    "segresnet": Job(
        "The stock SegResNet, as a request to a running server",
        SEGRESNET,
        is_shortened=True,
        prepare=Inputs.segresnet,
        peers={"Stock app": partial(_served, start=apps.stock), "KonfAI": _konfai},
        peer_pass=_SEGRESNET_PASS,
        ours=lambda run, settings: _served(run, partial(apps.ours, settings={"device": "cpu", **settings})),
        targets=(2, 8),
    ),
}
