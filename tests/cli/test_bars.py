"""What a terminal shows of progress, during the work and after it."""

import io
import logging
import random
import re
import sys
import unicodedata

import pytest

from lowmem import Progress
from lowmem.cli import bars, main
from lowmem.cli.bars import bar_lines, progress_bars
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.utils.progress import counting
from lowmem.utils.units import MIB
from tests.support.helpers import CONVOLUTION, blobs, make_model, publish_random_weights, save_nifti
from tests.support.terminal import in_a_terminal


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(bars, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(bars, "_FRAME_SECONDS", 0.005)
    monkeypatch.setattr("lowmem.utils.progress.QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("TQDM_DISABLE", raising=False)


@pytest.fixture
def segment(tmp_path, monkeypatch):
    """Give a function that runs a batch of two scans, and calls `on_patch` before each patch of the second."""
    publish_random_weights(make_model(tmp_path))
    (tmp_path / "m.yaml").write_text(f"labels: a,b,c\nroi_size: 16\nnetwork: {CONVOLUTION}\ndevice: cpu", "utf-8")
    for name in ("a", "b [red]{n}"):
        save_nifti(tmp_path / "scans" / f"{name}.nii", blobs((30, 26, 21)))
    predict = TorchPredictor.__call__

    def segment(on_patch=lambda: None):
        def watched(*arguments):
            if (tmp_path / "masks" / "a.nii").exists():
                on_patch()
            return predict(*arguments)

        monkeypatch.setattr(TorchPredictor, "__call__", watched)
        with monkeypatch.context() as patch:  # The command sets up its log only if pytest has not.
            patch.setattr(logging.root, "handlers", [])
            return main(["segment", "scans", "--model", "m.yaml", "-o", "masks", "--set", "sw_batch_size=1"])

    return segment


def test_a_batch_shows_its_bars_below_the_messages_and_leaves_only_those(segment):
    screens = []

    def look():
        if not screens:
            logging.getLogger("lowmem").warning("Look out.")
        screens.append(terminal.wait_for(rf"^Patches of b \[red]{{n}}\.nii .*\| {len(screens)}/"))

    with in_a_terminal() as terminal:
        assert segment(look) == 0
        after = terminal.lines()
    *messages, scans, patches = screens[1]
    assert re.fullmatch(r"Scans +50% \|█+ +\| 1/2, 0:00:\d\d left", scans)
    assert re.search(rf"\| 1/{len(screens)}, 0:00:\d\d left$", patches)
    assert re.fullmatch(r"masks.a\.nii \([\d.]+ s\)", messages[-2])
    assert (messages[-1], after[: len(messages)]) == ("Look out.", messages)
    assert [line for line in after if "|" in line or " left" in line] == []


@pytest.mark.parametrize(
    ("error", "status", "last"), [(KeyboardInterrupt, 130, []), (OSError("No disk."), 1, ["lowmem: No disk."])]
)
def test_no_bar_outlasts_ctrl_c_or_an_error_and_stdout_has_none(segment, error, status, last):
    def fail():
        before.extend(terminal.wait_for("^Patches of b")[:-2])
        raise error

    with in_a_terminal(stdout=(stdout := io.StringIO())) as terminal:
        before = []
        assert segment(fail) == status
        assert terminal.lines() == [*before, *last]
        assert (sys.stdout, sys.stderr) == (stdout, terminal.stream)
    assert re.fullmatch(r"masks.a\.nii \([\d.]+ s\)\n", stdout.getvalue())


def test_a_file_gets_the_plain_lines(segment, capsys):
    assert segment() == 0
    stderr = capsys.readouterr().err
    assert re.search(r"^Patches of a\.nii: 1 of \d+, 0:00:\d\d left$", stderr, re.MULTILINE)
    assert re.search(r"^Scans: 1 of 2, 0:00:\d\d left$", stderr, re.MULTILINE)
    assert not set(stderr) & set("\r\x1b")


@pytest.mark.parametrize("variable", [("TERM", "dumb"), ("TQDM_DISABLE", "1")])
def test_a_terminal_can_have_the_plain_lines(monkeypatch, caplog, variable):
    monkeypatch.setenv(*variable)
    with caplog.at_level("INFO", "lowmem"), in_a_terminal(), progress_bars(), counting("Scans", 2) as advance:
        advance(1)
    assert [Progress.from_line(message).done for message in caplog.messages] == [1]


def test_neither_half_a_line_nor_the_line_of_another_rank_is_torn():
    with in_a_terminal(40) as terminal, progress_bars(), counting("Scans", 9), counting("Patches", 5) as advance:
        terminal.wait_for("^Patches")
        print("First", end="", flush=True)
        advance(1)
        assert terminal.lines() == ["First"]
        print(" and second")
        terminal.wait_for("^Patches: 1/5")
        with pytest.MonkeyPatch.context() as other_rank:
            other_rank.setattr(sys, "stdout", terminal.stream)
            other_rank.setattr(sys, "stderr", terminal.stream)
            with progress_bars(is_leader=False):
                print("Third")
        assert terminal.lines() == ["First and second", "Third"]


def test_bars_fit_any_width_and_keep_the_time_left():
    generator = random.Random(0)
    for _ in range(300):
        name = "".join(generator.choices("ab {}%é肝\x1b\n\udcff", k=generator.randrange(1, 90)))
        width, encoding = generator.randrange(1, 121), generator.choice(["utf-8", "cp437", "ascii"])
        progress = Progress(f"Patches of {name}", 12, 480, 70, outer=Progress("Scans", 0, 3, None))
        outer, inner = bar_lines(progress, width, encoding)
        for line in (outer, inner):
            assert line.encode(encoding).decode(encoding).isprintable()
            assert sum(1 + (unicodedata.east_asian_width(letter) == "W") for letter in line) <= width
        assert width < 20 or inner.endswith("12/480, 0:01:10 left")
        assert width < 60 or inner.count("|") == 2


@pytest.mark.parametrize(
    ("progress", "pattern"),
    [
        (
            Progress("Downloading", 50 * MIB, 200 * MIB, 9, "bytes"),
            r"Downloading  25% \|#+ +\| 50/200 MiB, 0:00:09 left",
        ),
        (Progress("Training", 40, 100, 4000, "percent"), r"Training  40% \|#+ +\| 1:06:40 left"),
        (Progress("Parts", 1, 5, None, current="part 2"), r"Parts, part 2  20% \|#+ +\| 1/5"),
        (Progress("Slices", 7, None, None, outer=Progress("Scans", 0, 1, None)), "Slices: 7 so far"),
    ],
)
def test_each_kind_of_loop_has_its_figures(progress, pattern):
    (line,) = bar_lines(progress, 79, "ascii")
    assert re.fullmatch(pattern, line)
