"""What a callback gets of loops, and what their log lines say."""

import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from lowmem import Progress, report_progress
from lowmem.utils import progress as module
from lowmem.utils.prefetch import prefetch, read_ahead
from lowmem.utils.progress import counting, log_progress, with_progress
from lowmem.utils.units import MIB


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", clock := SimpleNamespace(now=0.0))
    clock.monotonic = lambda: clock.now
    return clock


def test_loops_report_their_start_their_steps_their_end_and_the_loop_around_them():
    with report_progress((seen := []).append), report_progress((again := []).append):
        for _ in with_progress("a", 1, "Outer"):
            for _ in with_progress("abc", 3, "Inner"):
                break
    list(with_progress("a", 1, "Later"))
    assert len(again) == len(seen)
    assert [([loop.what for loop in each.nested()], each.done, each.is_over) for each in seen] == [
        (["Outer"], 0, False),
        (["Outer", "Inner"], 0, False),
        (["Outer", "Inner"], 0, True),
        (["Outer"], 1, False),
        (["Outer"], 1, True),
    ]


def test_a_loop_that_a_traceback_holds_ends_with_the_block():
    held = with_progress("ab", 2, "Held")
    with pytest.raises(ZeroDivisionError), report_progress((seen := []).append):
        _ = next(held), 1 / 0
    held.close()
    assert [each.is_over for each in seen] == [False, True]


def test_the_time_left_falls_within_a_step_but_not_below_that_of_the_steps_to_come(clock):
    with report_progress((seen := []).append), counting("Scans", 9, done=5) as advance:
        clock.now += 100
        advance(1)
        for _ in with_progress("ab", 2, "Patches"):
            clock.now += 70
    assert [each.nested()[0].seconds_left for each in seen[:5]] == [None, 300, 300, 230, 200]


def test_loops_in_our_threads_are_reported():
    with report_progress((seen := []).append):
        with closing(prefetch(lambda name: list(with_progress("ab", 2, name)), ["first", "second"], 2)) as results:
            list(results)
        with closing(read_ahead(with_progress("ab", 2, "third"))) as results:
            list(results)
    assert {each.what: each.done for each in seen if each.is_over} == {"first": 2, "second": 2, "third": 2}


def test_a_failing_callback_is_logged_once_and_the_work_goes_on(caplog):
    with report_progress(lambda progress: 1 / 0):
        assert list(with_progress("abc", 3, "Scans")) == ["a", "b", "c"]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_a_callback_stops_the_work_as_ctrl_c_does():
    def stop(progress):
        if progress.done:
            calls.append(progress)
            raise KeyboardInterrupt

    calls, taken = [], []
    with pytest.raises(KeyboardInterrupt), report_progress(stop):
        taken += with_progress("abc", 3, "Scans")
    assert (taken, len(calls)) == (["a"], 1)


def test_the_lines_come_every_five_seconds_and_count_downloads_in_mib(clock, caplog):
    with caplog.at_level("INFO", "lowmem"):
        for total in (6 * MIB - 1, None):
            with counting("Downloading a.pt", total, "bytes") as advance:
                for _ in range(3):
                    clock.now += 3
                    advance(2 * MIB)
    assert caplog.messages == ["Downloading a.pt (MiB): 4 of 6, 0:00:03 left", "Downloading a.pt (MiB): 4 so far"]


@pytest.mark.parametrize(
    "prefix",
    ["", "[rank 0] ", "[2026-01-02 03:04:05,678] [9] [MainThread] [INFO] (lowmem.utils.progress:57) - [rank 0] "],
)
def test_every_line_is_read_back(caplog, prefix):
    generator = random.Random(0)
    for _ in range(100):
        what = "Patches of " + "".join(generator.choices(["é", ": ", "[x] ", "1 of 2", ") - ", ", "], k=4))
        known = generator.randrange(1, 10**6), generator.choice([0, 59, 86400, 200_000])
        progress = Progress(what, generator.randrange(99), *generator.choice([known, (None, None)]))
        with caplog.at_level("INFO", "lowmem"):
            log_progress(progress)
        assert Progress.from_line(f"{prefix}{caplog.messages[-1]}\r\n") == progress


@pytest.mark.parametrize("line", ["", "Epoch 1 of 4: loss 4.6, 1% waiting for data, 0:00:28 left", "Scans: 1 of 2"])
def test_other_lines_are_not(line):
    assert Progress.from_line(line) is None
