"""Give the same Runs to our app and to every peer, and write docs/peers.md and its plot."""

from collections import defaultdict
from pathlib import Path

from benchmarks.common import equal_share, make_parser, workspace
from benchmarks.comparison import OURS, PROGRAMS, Workload, measure
from benchmarks.measurement import Measurement
from benchmarks.peers import launch
from benchmarks.plot import write_plot

WORKLOADS = {
    "125": Workload(125),
    "500": Workload(500),
    "5000": Workload(5000),
    "1mm": Workload(500, 1.0),
    "classes": Workload(500, classes=105),
    "budget": Workload(500, 1.0, options={"ram_budget": "512MiB"}),
    "largest": Workload(500, options={"largest_cc": True}),
    "fast": Workload(500, options={"speed": "fast"}),
}
_PLOTTED = ("125", "500", "5000")
_SAME_RECIPE = ("Stock app", "MONAI, expert")  # the others normalise in their own way, so their masks differ
_PAGE = """\
# Run beside the peers

This page compares the peak RAM and the time of one Run in our app and in four other programs. `python -m benchmarks`
writes it, and [Benchmarks](benchmarks.md#run-with-the-probe) gives the full command, the hardware and the set-up of
each peer.

Brackets give a peer's memory and time as multiples of ours. A percentage is the share of voxels in which its mask
equals ours. A program that grew by more than {cap_gib:g} GiB was ended at that cap. An empty cell was not run.

{table}
"""


def table_cell(program: str, run: Measurement, ours: Measurement) -> str:
    if run.capped:
        return "ended at the cap"
    if program == OURS or ours.capped:
        return str(run)
    equal = f"; {equal_share(run.result, ours.result):.4%} equal" if program in _SAME_RECIPE else ""
    return f"{run} ({run.gib / ours.gib:.1f}×, {run.seconds / ours.seconds:.1f}×){equal}"


def main() -> None:
    parser = make_parser("benchmarks", __doc__)
    parser.add_argument("--works", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the workloads to run")
    parser.add_argument("--peer-works", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="run peers too")
    parser.add_argument("--output", type=Path, default=Path("docs"), help="the folder for peers.md and peers.png")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    launch.install()

    lines = [f"| Workload | {' | '.join(PROGRAMS)} |", "|---" * (len(PROGRAMS) + 1) + "|"]
    plotted: dict[str, dict[int, Measurement]] = defaultdict(dict)
    with workspace(args) as (folder, scan):
        for name in (name for name in WORKLOADS if name in args.works):
            workload, runs, cells = WORKLOADS[name], {}, dict.fromkeys(PROGRAMS, "")
            for program in PROGRAMS if name in args.peer_works and not workload.options else [OURS]:
                runs[program] = measure(program, workload, scan, folder, args.cap)
                cells[program] = table_cell(program, runs[program], runs[OURS])
                print(f"{workload}: {program}: {cells[program]}", flush=True)
                if name in _PLOTTED:
                    plotted[program][workload.slices] = runs[program]
            lines.append(f"| {workload} | {' | '.join(cells.values())} |")
            write_page(args.output, lines, plotted, args.cap)


def write_page(folder: Path, table: list[str], plotted: dict[str, dict[int, Measurement]], cap_gib: float) -> None:
    page = _PAGE.format(cap_gib=cap_gib, table="\n".join(table))
    if plotted:
        write_plot(folder / "peers.png", plotted, "Run on 512×512 slices at 1.5 mm with 13 classes")
        page += "\n![Memory against the length of the scan](peers.png)\n"
    (folder / "peers.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
