"""Slicer is told apart from scripts, and hears each warning once. test_slicer.py runs its panel against a server."""

from types import SimpleNamespace

import numpy as np
import pytest

from lowmem_app.datastore.edits import Studies
from lowmem_app.routes.slicer import dialogs, recognition, runs, trains
from sample_data.dicom import write_series


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(recognition, "_asked", {})
    for module in (recognition, dialogs):
        monkeypatch.setattr(module, "time", clock)
    return clock


def is_slicer(path, host="a", method="GET", agent=False):
    headers = [(b"user-agent", b"a browser")] * agent
    return recognition._recognise({"method": method, "path": path, "client": (host, 1), "headers": headers}) == host


def test_only_the_request_that_follows_the_question_for_a_login_is_slicers(clock):
    assert not any(map(is_slicer, ["/info/", "/auth/", "/auth/"]))  # two Slicers behind one tunnel
    assert [is_slicer("/info/", agent=True), is_slicer("/info/", host="b")] == [False, False]
    assert [is_slicer("/info/") for _ in range(3)] == [True, True, False]

    is_slicer("/auth/")
    is_slicer("/datastore/label", method="PUT", agent=True)
    assert not is_slicer("/info/")

    for login in (["/auth/token", "/auth/token/valid"], []):
        is_slicer("/auth/")
        clock.now += 60
        assert not any(map(is_slicer, login))
        assert is_slicer("/info/") == bool(login)


def test_a_warning_is_news_again_for_another_scan_and_after_a_pause(clock):
    told = dialogs.Told(seconds=10)
    assert told.news({"tilted": "one", "empty": "one"}) == ["tilted", "empty"]
    clock.now = 8
    assert told.news({"tilted": "one", "empty": "two"}) == ["empty"]
    clock.now = 16
    assert told.news({"tilted": "one", "empty": "two"}) == ["tilted"]


def test_a_warning_that_did_not_fit_in_the_dialog_is_still_news():
    told, warnings = dialogs.Told(seconds=10), dict.fromkeys("abcdefgh", "one")
    assert [told.news(warnings) for _ in range(3)] == [list("abcdefgh"), list("gh"), []]


def test_a_stopped_train_says_that_it_has_published_and_skips_hide_no_warning():
    stats = {"stage": "stopped", "published": True, "skipped": dict.fromkeys("abcdef", "why"), "warnings": ["Mirrored"]}
    published, skipped, warning = trains._faults(stats)
    assert ("Run uses those" in published, "a, b, c, d, e, f" in skipped, warning) == (True, True, "Mirrored")


def test_a_kept_mask_is_not_for_a_series_that_has_grown_unnoticed(tmp_path, monkeypatch):
    *_, last = write_series(tmp_path / "ct", np.zeros((4, 4, 9), np.int16), np.eye(4))
    last.rename(aside := tmp_path / "aside")
    monkeypatch.setattr(Studies, "require", lambda *_: SimpleNamespace(path=last.parent))
    monkeypatch.setattr(runs, "app_instance", lambda: SimpleNamespace(datastore=lambda: object.__new__(Studies)))
    before = runs._version_of("ct")
    aside.rename(last)
    assert before and runs._version_of("ct") not in ("", before)


def test_a_dialog_stays_short_whatever_it_has_to_say():
    text = dialogs.dialog("Read this:", ["\udce9 " + "long " * 999] * 1000, "Click.").body.decode()
    assert (len(text) < 3500, "And 994 more" in text, text.endswith("Click.")) == (True, True, True)
