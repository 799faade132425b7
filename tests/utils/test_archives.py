"""A zip is unpacked whole or not at all, and never outside its folder."""

import random
import stat
import zipfile

import pytest

from lowmem.errors import DiskError
from lowmem.utils import archives
from lowmem.utils.archives import BadZipError, unzip, unzipped

FILES = {"plans.json": b"{}", "fold 0/Gewichte ä.pth": bytes(range(256)) * 20}


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return path


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("top", ["", "./", "model/", "home/me/model/", "model\\"])
def test_zips_as_people_make_them_give_the_same_folder(tmp_path, top):
    extras = {"__MACOSX/model/._plans.json": b"x", ".DS_Store": b"x", f"{top}._plans.json": b"x", "empty/": b""}
    archive = write_zip(tmp_path / "a.zip", {top + name: content for name, content in FILES.items()} | extras)
    unzip(archive, tmp_path / "new" / "model")
    assert files_in(tmp_path / "new" / "model") == files_in(unzipped(archive, tmp_path / "kept")) == FILES
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model"]


def test_a_named_folder_keeps_the_only_folder_in_it(tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"model/trainer/plans.json": b"{}", "README": b""})
    unzip(archive, tmp_path / "model")
    assert files_in(tmp_path / "model") == {"trainer/plans.json": b"{}"}


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "out of the folder") for name in ("../x", "a/../../x", "..\\x", "/x", "C:/x", "a/.. /x")),
        (link("fold_1"), "is a link"),
        ("./plans.json", "occurs twice"),
        ("plans.json/x", "the same name"),
    ],
)
def test_an_unsafe_member_is_refused_and_nothing_is_left(tmp_path, name, message):
    archive = write_zip(tmp_path / "a.zip", FILES | {name: b"x"})
    with pytest.raises(BadZipError, match=message):
        unzip(archive, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_BYTES", "disk"])
def test_too_much_is_refused_before_anything_is_written(tmp_path, monkeypatch, limit):
    archive = write_zip(tmp_path / "a.zip", FILES)
    if limit == "disk":
        monkeypatch.setattr("lowmem.utils.disk.usable_disk", lambda *_: 1000)
    else:
        monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(DiskError if limit == "disk" else BadZipError, match=r"a\.zip"):
        unzip(archive, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [archive]


def test_a_cut_or_changed_zip_is_named_or_gives_the_right_bytes(tmp_path):
    whole, rng, refusals = write_zip(tmp_path / "a.zip", FILES).read_bytes(), random.Random(0), []
    for trial in range(200):
        place = rng.randrange(len(whole))
        rest = b"" if trial % 4 == 0 else bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
        (tmp_path / "a.zip").write_bytes(whole[:place] + rest)
        try:
            unzip(tmp_path / "a.zip", out := tmp_path / str(trial))
        except (BadZipError, DiskError) as error:
            refusals.append(str(error))
            assert not out.exists()
        else:
            assert files_in(out) == FILES
    assert len(refusals) > 100
    assert all("a.zip" in text for text in refusals)


def test_equal_zips_are_unpacked_once_and_a_changed_one_again(tmp_path):
    first = unzipped(write_zip(tmp_path / "a.zip", FILES), tmp_path / "kept")
    (first / "mark").touch()
    assert (unzipped(write_zip(tmp_path / "b.zip", FILES), tmp_path / "kept") / "mark").exists()
    changed = FILES | {"plans.json": b"[]"}
    assert files_in(unzipped(write_zip(tmp_path / "a.zip", changed), tmp_path / "kept")) == changed


def test_a_file_that_windows_would_take_for_a_device_gets_another_name(tmp_path):
    unzip(write_zip(tmp_path / "a.zip", dict.fromkeys(["a/NUL", "aux.py", "auxiliary.py"], b"x")), tmp_path / "out")
    assert sorted(file.name for file in (tmp_path / "out").rglob("*")) == ["_NUL", "_aux.py", "a", "auxiliary.py"]
