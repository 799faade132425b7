"""The cache works in a folder whose name has accents, or refuses it by name."""

import locale
import os
import sys
from types import SimpleNamespace

import blosc2
import pytest

import lowmem
from tests.support.helpers import (
    make_model,
    publish_random_weights,
)


def test_blosc2_finds_a_cache_under_a_windows_user_with_accents(tmp_path, scan, monkeypatch):
    """Its C library gets UTF-8, and Windows' `fopen` reads that in the code page of the C locale."""
    state = {"locale": "German_Germany.1252"}

    def setlocale(_, name=None):
        state["locale"] = "German_Germany.utf8" if name == ".UTF8" else name or state["locale"]
        return state["locale"]

    def as_opened(path):
        return path.encode().decode("utf-8" if state["locale"].endswith("utf8") else "cp1252")

    publish_random_weights(make_model(tmp_path))
    expected = lowmem.segment(scan, make_model(tmp_path), "plain.nii").path.read_bytes()
    zeros, opened = blosc2.zeros, blosc2.open
    monkeypatch.setattr(
        blosc2, "zeros", lambda *args, urlpath, **more: zeros(*args, urlpath=as_opened(urlpath), **more)
    )
    monkeypatch.setattr(blosc2, "open", lambda path, **more: opened(as_opened(path), **more))
    monkeypatch.setattr("lowmem.cache.entry.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(locale, "setlocale", setlocale)
    for output in ("written.nii", "read.nii"):
        state["locale"] = "German_Germany.1252"  # as in a new process
        result = lowmem.segment(scan, make_model(tmp_path, cache_dir=tmp_path / "Jürgen"), output)
        assert result.path.read_bytes() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has names that are not Unicode")
def test_a_cache_folder_that_blosc2_cannot_name_is_refused(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, cache_dir=tmp_path / os.fsdecode(b"M\xfcller")))
    with pytest.raises(lowmem.LowmemError, match="Set 'cache_dir'"):
        lowmem.segment(scan, model, "mask.nii")
