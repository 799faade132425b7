"""Run by us and by every peer on the same work. Writes the table and the plot of the documentation."""

import argparse
from collections import defaultdict
from pathlib import Path

from benchmarks.apps import Measurement
from benchmarks.common import add_cap, add_scan, workspace
from benchmarks.comparison import OURS, SIDES, Work, equal_share, measure
from benchmarks.peers import launch
from benchmarks.plot import write_plot

WORKS = {
    "125": Work(125),
    "500": Work(500),
    "5000": Work(5000),
    "1mm": Work(500, 1.0),
    "classes": Work(500, classes=105),
    "budget": Work(500, 1.0, options={"ram_budget": "512MiB"}),
    "largest": Work(500, options={"largest_cc": True}),
    "fast": Work(500, options={"speed": "fast"}),
}
_PLOTTED = ("125", "500", "5000")
_SAME_RECIPE = ("Stock app", "MONAI, expert")  # the others normalise in their own way, so their masks differ


def cell(side: str, run: Measurement, ours: Measurement) -> str:
    if run.capped:
        return "ended at the cap"
    if side == OURS or ours.capped:
        return str(run)
    equal = f"; {equal_share(run.result, ours.result):.4%} equal" if side in _SAME_RECIPE else ""
    return f"{run} ({run.gib / ours.gib:.1f}×, {run.seconds / ours.seconds:.1f}×){equal}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_scan(parser)
    add_cap(parser)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS), help="default: all")
    parser.add_argument("--peer-works", nargs="*", choices=WORKS, default=list(WORKS), help="those that peers get too")
    parser.add_argument("--output", type=Path, default=Path("docs"), help="the folder for peers.md and peers.png")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    launch.install()

    lines = [f"| Work | {' | '.join(SIDES)} |", "|---" * (len(SIDES) + 1) + "|"]
    plotted: dict[str, dict[int, Measurement]] = defaultdict(dict)
    with workspace(args) as (folder, scan):
        for name in (name for name in WORKS if name in args.works):
            work, runs, cells = WORKS[name], {}, dict.fromkeys(SIDES, "")
            for side in SIDES if name in args.peer_works and not work.options else [OURS]:
                runs[side] = measure(side, work, scan, folder, args.cap)
                cells[side] = cell(side, runs[side], runs[OURS])
                print(f"{work}: {side}: {cells[side]}", flush=True)
                if name in _PLOTTED:
                    plotted[side][work.slices] = runs[side]
            lines.append(f"| {work} | {' | '.join(cells.values())} |")
            write_page(args.output, lines, plotted, args.cap)


def write_page(folder: Path, table: list[str], plotted: dict[str, dict[int, Measurement]], cap_gib: float) -> None:
    page = [
        "# Run beside the peers",
        f"`python -m benchmarks` writes this page. [Benchmarks](benchmarks.md#run) has the method and the machine. The "
        f"cap was {cap_gib:g} GiB.\n"
        "In brackets are a peer's memory and time as multiples of ours. An empty cell was not run.",
        "\n".join(table),
    ]
    if plotted:
        write_plot(folder / "peers.png", plotted, "Run on 512×512 slices at 1.5 mm with 13 classes")
        page.append("![Memory against the length of the scan](peers.png)")
    (folder / "peers.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
