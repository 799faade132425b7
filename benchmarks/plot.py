"""Plot memory against the length of the scan."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measurement import Measurement


def write_plot(path: Path, by_program: Mapping[str, Mapping[int, Measurement]], title: str) -> None:
    """Draw a line for each program through its measurements, which are keyed by the number of slices."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title=title)
    axes.set(xlabel="Slices (a cross: ended at the cap)", ylabel="GiB above idle")
    for program, runs in by_program.items():
        (line,) = axes.plot(list(runs), [run.gib for run in runs.values()], "o-", label=program)
        capped = {slices: run.gib for slices, run in runs.items() if run.capped}
        axes.plot(list(capped), list(capped.values()), "x", color=line.get_color(), markersize=14)
    lengths, sizes = sorted({slices for runs in by_program.values() for slices in runs}), (0.25, 0.5, 1, 2, 4, 8, 16)
    axes.set_xticks(lengths, [f"{slices:,}" for slices in lengths])
    axes.set_yticks(sizes, [f"{size:g}" for size in sizes])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
