"""`lowmem models` says what can run and which weights are at hand, and downloads only when it is asked to."""

import json

import pytest

from benchmarks.nnunet_results import write_results
from benchmarks.totalsegmentator_weights import write_task
from lowmem.cli import main
from lowmem.models.files import builtin_files
from lowmem.models.importers.totalsegmentator import names
from tests.support.bundles import tiny_bundle
from tests.support.helpers import make_model, publish_random_weights
from tests.support.sites import serving
from tests.support.totalsegmentator import releases


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(tmp_path / "weights"))


@pytest.fixture
def site(tmp_path):
    for name in ("totalsegmentator_liver_vessels", "totalsegmentator_fastest"):
        write_task(tmp_path / "published", name)
    with serving(releases(tmp_path / "published")) as site:
        yield site


def printed(capsys, *words):
    assert main(["models", *map(str, words)]) == 0
    text = capsys.readouterr().out
    return json.loads(text) if "--json" in words else text


@pytest.mark.slow
def test_the_list_has_every_kind_of_model_and_survives_a_broken_one(tmp_path, site, capsys):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "organs.yaml").write_text("labels: {liver: 5}\nmodality: MR")
    (tmp_path / "models" / "broken.yaml").write_text("labels: [")
    publish_random_weights(trained := make_model(tmp_path, "own"))
    tiny_bundle(bundle := tmp_path / "model" / "spleen_bundle")
    found = {each["name"]: each for each in printed(capsys, "--json", "--set", f"pretrained_path={site.url}")}
    assert set(found) == {*builtin_files(), *names(), "sam_2d", "sam_3d", "organs", "broken", "own.pt", str(bundle)}
    assert [name for name, each in found.items() if each["error"]] == ["broken"]
    assert (found["own.pt"]["weights"], found["own.pt"]["bytes"]) == ("trained", trained.published_path.stat().st_size)
    assert (site.replies, (tmp_path / "weights").exists()) == ([], False)

    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in printed(capsys).splitlines() if line}
    assert rows["totalsegmentator"] == "CT 117 Apache-2.0 about 1.09 GiB not downloaded"
    assert rows["totalsegmentator_brain_aneurysm"].startswith("MR 1 CC-BY-NC-4.0")
    assert rows["segmentation"] == "CT 25 Apache-2.0 - not downloaded"
    assert rows["vertebra_pipeline"].endswith("not downloaded")
    assert rows["organs"] == "MR 1 - - untrained"
    assert rows["broken"].startswith("cannot be loaded")


def test_one_model_is_shown_with_its_values_and_its_credit(capsys):
    text = printed(capsys, "totalsegmentator_fast")
    assert all(part in text for part in ("    5  liver\n", "  117  costal_cartilages\n", "Wasserthal", "Apache-2.0"))
    assert printed(capsys, "--model", "totalsegmentator_fast") == text


def test_a_model_is_shown_by_its_path(tmp_path, capsys):
    folder = write_results(tmp_path, folds=(0, 1))
    shown = printed(capsys, folder, "--json")
    assert shown["structures"] == {"liver": 1, "spleen": 2, "kidney": 3}
    assert shown["bytes"] == sum(file.stat().st_size for file in folder.rglob("*.pth"))


def test_a_download_brings_the_coarse_model_too(site, capsys):
    words = ("totalsegmentator_liver_vessels", "--json", "--set", f"pretrained_path={site.url}")
    before, after = printed(capsys, *words), printed(capsys, *words, "--download")
    assert (before["weights"], before["bytes"]) == ("not downloaded", (230 + 135) * 10**6)
    assert (after["weights"], len(after["files"]), len(site.replies)) == ("downloaded", 2, 2)


@pytest.mark.parametrize(("word", "message"), [("--download", "needs a model"), ("unheard_of", "There is no model")])
def test_mistakes_are_named(capsys, word, message):
    assert main(["models", word]) == 1
    assert message in capsys.readouterr().err
