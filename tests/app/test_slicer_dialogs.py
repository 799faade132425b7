"""Slicer is told apart from scripts, and hears each warning once. test_slicer.py runs its panel against a server."""

from types import SimpleNamespace

import pytest

from lowmem_app.routes.slicer import dialogs, recognition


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
    for clock.now in (8, 16):
        assert told.news({"tilted": "one"}) == []
    assert told.news({"tilted": "two", "empty": "one"}) == ["tilted", "empty"]


def test_a_dialog_stays_short_whatever_it_has_to_say():
    text = dialogs.dialog("Read this:", ["\udce9 " + "long " * 999] * 1000, "Click.").body.decode()
    assert (len(text) < 3500, "And 994 more" in text, text.endswith("Click.")) == (True, True, True)
