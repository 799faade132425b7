"""Time whole Runs with networks of real size: each job in its peer, and in ours by default and with speed=fast.

Each program gets a fresh process, an empty cache and the same scan and weights. Commands are measured from their start
to their end. The two apps and KonfAI are measured once they are idle, and their memory is counted from there.
"""

import argparse
import hashlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import (
    add_settings_option,
    cpu_name,
    equal_share,
    label_path,
    load_nifti,
    make_parser,
    read_voxels,
    scratch_folder,
)
from benchmarks.measurement import Measurement, counting_passes
from benchmarks.whole_run_inputs import PUBLISHED, SMALL, Inputs, write_structures
from benchmarks.whole_run_jobs import JOBS, OUR_PASS, Job, Run
from sample_data.phantom import ORGANS, REFERENCE_SHAPE, REFERENCE_SPACING_MM, write_phantom

_SPEEDS = {"default": {}, "fast": {"speed": "fast"}}
_PROGRAMS = ("peers", *_SPEEDS)


@dataclass
class Result:
    """A result is one line of the JSON file."""

    job: str
    program: str
    scan: str  # which slices of which inputs
    machine: str
    seconds: float
    gib: float
    passes: dict[str, int]  # for each size of patch, since a coarse model and our check of the back end have their own
    network_seconds: float
    mask: str
    labels: int
    labelled_share: float
    against: dict[str, dict[str, float]] = field(default_factory=dict)  # each peer's ratio, equal voxels and target

    def __str__(self) -> str:
        passes = ", ".join(f"{count} of {size}" for size, count in self.passes.items())
        own = (
            f"  {self.program}: {self.seconds:.1f} s, {self.gib:.2f} GiB; {self.network_seconds:.1f} s in passes "
            f"({passes}); {self.labels} labels in {self.labelled_share:.1%} of voxels"
        )
        return "\n".join([own, *(f"    {_comparison(peer, **each)}" for peer, each in self.against.items())])

    def compare(self, peers: Sequence["Result"], targets: Mapping[str, float]) -> None:
        for peer in peers:
            equal = equal_share(Path(self.mask), Path(peer.mask))
            self.against[peer.program] = {"ratio": peer.seconds / self.seconds, "equal": equal}
            if peer.program in targets:
                self.against[peer.program]["target"] = targets[peer.program]


def _comparison(peer: str, ratio: float, equal: float, target: float | None = None) -> str:
    verdict = f" (target {target:g}×: {'met' if ratio >= target else 'MISSED'})" if target else ""
    return f"{ratio:.2f}× as fast as {peer}{verdict}; {equal:.4%} of voxels equal"


def latest_peers(file: Path, job: str, scan: str, machine: str) -> list[Result]:
    """Return each peer's last result for the same work on the same machine, so that ours can be run again alone."""
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    results = (Result(**json.loads(line)) for line in lines)
    latest = {each.program: each for each in results if (each.job, each.scan, each.machine) == (job, scan, machine)}
    return [latest[peer] for peer in JOBS[job].peers if peer in latest and Path(latest[peer].mask).exists()]


def programs(job: Job, args: argparse.Namespace) -> Iterator[tuple[str, Callable[[Run], Measurement], float | None]]:
    """Yield the name of each chosen program, what measures it, and its target unless it is a peer."""
    if "peers" in args.programs:
        yield from ((name, measure, None) for name, measure in job.peers.items())
    for (speed, own), target in zip(_SPEEDS.items(), job.targets, strict=True):
        if speed in args.programs:
            settings = dict(args.set) | own
            name = " ".join(["Ours", *(f"{key}={value}" for key, value in settings.items())])
            yield name, partial(job.ours, settings=settings), target


@contextmanager
def going_on(what: str, failures: list[str]) -> Iterator[None]:
    """Report a failure without losing the programs that are still to come."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        print(f"  {what} has FAILED.", flush=True)
        failures.append(what)


def run_job(name: str, inputs: Inputs, args: argparse.Namespace, failures: list[str]) -> None:
    job, size = JOBS[name], load_nifti(inputs.scan).shape
    slices = inputs.middle(job.shape, args.depth if job.is_shortened else 0)
    model, (scan,) = job.prepare(inputs), inputs.studies(slices, args.trim).glob("*.nii.gz")
    width, height, _ = load_nifti(scan).shape
    part = f"the middle {len(slices)} of its" if len(slices) < size[2] else "all its"
    print(f"{job.title}, {inputs.shapes[job.shape]}, on a scan of {width}×{height} with {part} {size[2]} slices:")
    sys.stdout.flush()
    key = name, f"{inputs.folder.name}/{scan.parent.name}", machine()
    for program, measure, target in programs(job, args):
        with going_on(f"{name}: {program}", failures), scratch_folder(inputs.folder) as folder:
            with counting_passes(OUR_PASS if target else job.peer_pass, folder) as passes:
                (output := folder / "output").mkdir()
                measured = measure(Run(model, scan, mask := output / "mask.nii.gz", args.cap))
            if measured.capped:
                raise MemoryError(str(measured))
            digest = hashlib.sha256(repr((key, program)).encode()).hexdigest()[:8]
            voxels = read_voxels(mask := mask.replace(inputs.folder / f"{name}-{digest}.nii.gz"))
            result = Result(
                name,
                program,
                *key[1:],
                seconds=measured.seconds,
                gib=measured.gib,
                passes=dict(passes.by_size.most_common()),
                network_seconds=passes.seconds,
                mask=str(mask),
                labels=len(np.unique(labelled := voxels[voxels > 0])),
                labelled_share=labelled.size / voxels.size,
            )
            try:
                if target:
                    result.compare(latest_peers(args.json, *key), {next(iter(job.peers)): target})
            finally:
                print(result, flush=True)
                with args.json.open("a", encoding="utf-8") as file:
                    print(json.dumps(asdict(result)), file=file)


def machine() -> str:
    return f"{cpu_name()}, {torch.get_num_threads()} of {os.cpu_count()} thread(s)"


def find_inputs(args: argparse.Namespace, work: Path) -> Inputs:
    """Return the inputs in a folder that is named after all that they are made from."""
    scan, structures, shapes = args.scan, args.structures, SMALL if args.small else PUBLISHED
    if not scan:
        shape, spacing = ((48, 48, 64), (2.0,) * 3) if args.small else (REFERENCE_SHAPE, REFERENCE_SPACING_MM)
        shape = shape if args.small else (*shape[:2], args.slices)
        scan = work / f"phantom-{shape[0]}-{shape[2]}" / "phantom.nii.gz"
        if not (structures := scan.with_name("structures.nii.gz")).exists():
            write_phantom(scan, label_path(scan), 0, shape, spacing)
            write_structures(label_path(scan), [organ.name for organ in ORGANS], structures)
    digest = hashlib.sha256(scan.read_bytes() + structures.read_bytes() + repr(shapes).encode()).hexdigest()[:8]
    (folder := work / digest).mkdir(exist_ok=True)
    return Inputs(folder, scan, structures, shapes)


def main() -> None:
    parser = make_parser("benchmarks.whole_run", __doc__)
    parser.add_argument("--structures", type=Path, help="TotalSegmentator's mask of the scan, to fit the weights to")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    text = "none only prepares; scans, weights and results stay in --work-dir, so the peers need to run only once"
    parser.add_argument("--programs", nargs="*", choices=_PROGRAMS, default=_PROGRAMS, help=text)
    parser.add_argument("--depth", type=float, default=1, help="shorten scans to this many patches, or not if it is 0")
    parser.add_argument("--trim", type=int, default=0, help="cut this many voxels off each side of every slice")
    parser.add_argument("--small", action="store_true", help="use tiny networks, and a tiny phantom, to try all out")
    parser.add_argument("--json", type=Path, help="append a line for each result here, not to results.jsonl there")
    add_settings_option(parser)
    args = parser.parse_args()
    if bool(args.scan) != bool(args.structures):
        parser.error("--scan and --structures go together")
    failures: list[str] = []
    with scratch_folder() as scratch:
        (work := (args.work_dir or scratch).resolve()).mkdir(parents=True, exist_ok=True)
        inputs, args.json = find_inputs(args, work), args.json or work / "results.jsonl"
        print(machine(), flush=True)
        for name in args.jobs:
            with going_on(name, failures):
                run_job(name, inputs, args, failures)
    if failures:
        sys.exit(f"These have failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
