"""A download ends with the right bytes, however often it breaks off."""

import io
import random
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from lowmem import LowmemError
from lowmem.errors import DiskError
from lowmem.models.download import download_folder
from tests.support.sites import serving

WEIGHTS = random.Random(0).randbytes(5000)


def zip_of(weights):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        zipped.writestr("model/weights", weights)
    return content.getvalue()


@pytest.fixture
def site():
    with serving({"model.zip": zip_of(WEIGHTS)}) as site:
        yield site


def fetch(site, tmp_path):
    download_folder(f"{site.url}/model.zip", tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".zip"] == ["model"]
    return (tmp_path / "model" / "weights").read_bytes()


def break_off(site, tmp_path):
    site.cuts = [2000, 0]
    with pytest.raises(LowmemError, match=r"could not be downloaded.*Save that file as .*model\.zip"):
        fetch(site, tmp_path)
    assert not (tmp_path / "model").exists()
    site.replies.clear()


@pytest.mark.parametrize(
    ("ignores", "starts"), [((), [0, 1000, 3000]), (("Range",), [0, 0, 0]), (("ETag",), [0, 0, 0])]
)
def test_a_broken_connection_is_taken_up_again(tmp_path, site, ignores, starts):
    site.cuts, site.ignores = [1000, 2000], ignores
    assert fetch(site, tmp_path) == WEIGHTS
    assert [start for _, start in site.replies] == starts


def test_a_reply_of_unknown_length_is_taken_whole(tmp_path, site):
    site.ignores = ("Content-Length",)
    assert fetch(site, tmp_path) == WEIGHTS


def test_a_server_that_never_gets_further_is_given_up(tmp_path, site):
    site.cuts, site.ignores = [1000] * 9, ("Range",)
    with pytest.raises(LowmemError, match="closed early"):
        fetch(site, tmp_path)
    assert len(site.replies) == 2


def test_a_later_call_goes_on_from_what_is_on_the_disk_even_after_a_login_page(tmp_path, site):
    break_off(site, tmp_path)
    site.page = b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>Log in</title>"
    with pytest.raises(LowmemError, match="login page of a proxy"):
        fetch(site, tmp_path)
    site.page = b""
    assert fetch(site, tmp_path) == WEIGHTS
    assert site.replies == [("model.zip", 2000)]


@pytest.mark.slow
def test_the_download_of_a_killed_process_goes_on(tmp_path, site):
    site.cuts = [2000]
    code = "import sys, pathlib, lowmem.models.download as d; d.download_folder(sys.argv[1], pathlib.Path(sys.argv[2]))"
    with subprocess.Popen([sys.executable, "-c", code, f"{site.url}/model.zip", tmp_path / "model"]) as process:
        site.before_reply = lambda: len(site.replies) == 2 and process.kill()
        assert process.wait(120) != 0
    assert fetch(site, tmp_path) == WEIGHTS
    assert [start for _, start in site.replies] == [0, 2000, 2000]


@pytest.mark.parametrize("ignores", [(), ("If-Range",)])
@pytest.mark.parametrize("newer", [WEIGHTS[::-1], b"short"], ids=["as long", "shorter"])
def test_the_start_of_one_version_is_not_joined_to_the_end_of_another(tmp_path, site, ignores, newer):
    break_off(site, tmp_path)
    site.files["model.zip"], site.ignores = zip_of(newer), ignores
    assert fetch(site, tmp_path) == newer


def test_a_damaged_download_is_not_kept(tmp_path, site):
    site.files["model.zip"] = zip_of(WEIGHTS).replace(WEIGHTS[:9], bytes(9))
    with pytest.raises(LowmemError, match="the reply is cut, damaged"):
        fetch(site, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_is_named_before_the_download(tmp_path, site, monkeypatch):
    monkeypatch.setattr("lowmem.utils.disk.usable_disk", lambda *_: 1000)
    with pytest.raises(DiskError, match=r"the download of model\.zip needs"):
        fetch(site, tmp_path)


def test_a_zip_that_the_user_has_saved_is_used_and_kept(tmp_path, site):
    (tmp_path / "model.zip").write_bytes(saved := zip_of(b"saved"))
    assert fetch(site, tmp_path) == b"saved"
    assert (site.replies, (tmp_path / "model.zip").read_bytes()) == ([], saved)


def test_of_two_that_want_a_file_one_downloads_it(tmp_path, site, monkeypatch):
    waits = threading.Event()
    monkeypatch.setattr("lowmem.models.download.logger.info", lambda text, *_: "Waiting" in text and waits.set())
    site.before_reply = lambda: waits.wait(20)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(download_folder, [f"{site.url}/model.zip"] * 2, [tmp_path / "model"] * 2, timeout=60))
    assert waits.is_set()
    assert (fetch(site, tmp_path), len(site.replies)) == (WEIGHTS, 1)
