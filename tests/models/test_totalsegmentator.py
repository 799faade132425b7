"""TotalSegmentator's tasks are as its own tables say, and their weights are found or fetched as it would do."""

import pickle
import shutil
import socket

import pytest
from totalsegmentator import config, map_to_binary, registry
from totalsegmentator.map_tasks_config import TASK_ID_WEIGHTS_CONFIGS
from totalsegmentator.python_api import get_task_config

from benchmarks.totalsegmentator_runs import results_in
from benchmarks.totalsegmentator_weights import write_task
from lowmem import LowmemError, load_model
from lowmem.models.importers.totalsegmentator import names, weights_dir
from lowmem.models.importers.totalsegmentator_tasks import table
from tests.support.sites import serving
from tests.support.totalsegmentator import releases

ORGANS, RIBS = (table().tasks["totalsegmentator"].networks[number].folder for number in (0, 4))
COARSE = table().tasks["totalsegmentator_fastest"].networks[0].folder
LIVER_AND_RIB = {"structures": "Liver,rib left 1"}


def their_arguments(name):
    """Return its task, and whether that is run with --fast or with --fastest."""
    task = name.removeprefix("totalsegmentator").removesuffix("_fastest").removesuffix("_fast").lstrip("_")
    (task,) = [each for each in registry.TASKS if each.lower() in (task, f"total_{task}".rstrip("_"))]
    return task, name.endswith("_fast"), name.endswith("_fastest")


@pytest.mark.parametrize("name", names())
def test_a_task_is_as_in_its_tables(name):
    (task, fast, fastest), ours = their_arguments(name), table().tasks[name]
    theirs = get_task_config(task, fast, fastest, quiet=True)
    ids = theirs["task_id"] if isinstance(theirs["task_id"], list) else [theirs["task_id"]]
    assert dict(enumerate(ours.structures, start=1)) == map_to_binary.class_map[task]
    weights = [{"foldername": network.folder, "version": network.release} for network in ours.networks]
    assert weights == [TASK_ID_WEIGHTS_CONFIGS[number] for number in ids]
    assert (ours.trainer, ours.configuration) == (theirs["trainer"], theirs["model"])
    assert ours.folds == tuple(map(str, theirs["folds"] or ()))
    assert (list(ours.zoom) if isinstance(ours.zoom, tuple) else ours.zoom) == (theirs["resample"] or 0)
    assert (ours.modality, ours.overlap) == (registry.task_modality(task), 0.2 if task.startswith("total") else 0.5)
    assert list(ours.cropped_to) == (theirs["crop"] or [])
    assert not any(theirs[key] for key in ("cascade", "remove_outside", "commercial"))
    if theirs["crop"] or task.startswith("total"):
        coarse = "mr_fast" if task.endswith("_mr") else "fast" if theirs["robust_crop"] else "fastest"
        assert ours.cropped_by == f"totalsegmentator_{theirs['crop_model'] or coarse}"
        assert [ours.margin_mm] * 3 == (theirs["crop_addon"] if theirs["crop_model"] else [20] * 3)
        assert set(ours.cropped_to) <= set(table().tasks[ours.cropped_by].structures)
    if len(ids) > 1:
        kinds = {"total": "5_parts", "total_v3": "5_parts_total_v3", "total_mr": "parts_mr"}
        parts = getattr(map_to_binary, f"class_map_{kinds.get(task, f'parts_{task}')}")
        assert [dict(enumerate(each.structures, start=1)) for each in ours.networks] == list(parts.values())[: len(ids)]


def test_each_of_its_other_tasks_is_refused_by_name():
    others = set(registry.TASKS) - {their_arguments(name)[0] for name in names()}
    assert others > set(map_to_binary.commercial_models)
    for task in others:
        with pytest.raises(LowmemError, match=f"{task} cannot be run here") as refusal:
            load_model(f"totalsegmentator_{task}")
        assert ("licence" in str(refusal.value)) == registry.requires_license(task)


@pytest.mark.parametrize(
    ("typed", "name"),
    [("TotalSegmentator", ""), ("totalsegmentator_total_mr", "_mr"), ("totalsegmentator-fast", "_fast")],
)
def test_a_task_is_found_as_people_type_it(typed, name):
    assert pickle.loads(pickle.dumps(load_model(typed))).name == f"totalsegmentator{name}"


@pytest.mark.parametrize("variables", [[], ["TOTALSEG_HOME_DIR"], ["TOTALSEG_HOME_DIR", "TOTALSEG_WEIGHTS_PATH"]])
def test_the_weights_are_where_it_keeps_them(tmp_path, monkeypatch, variables):
    for name in ("TOTALSEG_HOME_DIR", "TOTALSEG_WEIGHTS_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE", *variables):
        monkeypatch.setenv(name, str(tmp_path / name))
    assert weights_dir() == config.get_weights_dir()


@pytest.fixture(scope="module")
def zips(tmp_path_factory):
    home = tmp_path_factory.mktemp("published")
    for name in ("totalsegmentator", "totalsegmentator_fastest"):
        write_task(home, name)
    return releases(home)


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(results_in(tmp_path)))
    return results_in(tmp_path)


@pytest.fixture
def offline():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield {"pretrained_path": f"http://127.0.0.1:{deaf.getsockname()[1]}"}


def files_in(folder):
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_only_the_networks_that_a_run_lacks_are_downloaded(zips, results):
    with serving(zips) as site:
        model = load_model("totalsegmentator", LIVER_AND_RIB | {"pretrained_path": site.url})
        assert (len(model.run_settings().labels), site.replies) == (117, [])
        assert len(list(model.served().networks())) == 3
        assert {path.name for path in results.iterdir()} == {ORGANS, RIBS, COARSE}
        before = files_in(results)
        load_model("totalsegmentator", {"pretrained_path": site.url}).served()
    assert sorted(path for path, _ in site.replies) == sorted(zips)
    assert before.items() < files_in(results).items()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"use_pretrained_model": False}])
def test_offline_it_names_all_the_zips_and_takes_them_as_they_are(zips, results, offline, settings):
    model = load_model("totalsegmentator", LIVER_AND_RIB | offline | settings)
    with pytest.raises(LowmemError, match="needs these zip files") as refusal:
        model.served()
    advice, *urls = str(refusal.value).split("\n  ")
    assert advice.endswith(f"{results}:")
    results.mkdir(parents=True, exist_ok=True)
    for url in urls:
        (results / url.rpartition("/")[2]).write_bytes(zips[url.removeprefix(f"{offline['pretrained_path']}/")])
    assert len(list(model.served().networks())) == len(urls) == 3


@pytest.mark.parametrize("fault", ["cut", "no fold", "empty"])
def test_damaged_weights_are_named_and_left_alone(tmp_path, results, offline, fault):
    write_task(tmp_path, "totalsegmentator_fastest")
    (checkpoint,) = results.rglob("*.pth")
    if fault == "cut":
        checkpoint.write_bytes(checkpoint.read_bytes()[:-200])
    else:
        shutil.rmtree(checkpoint.parents[fault == "empty"])
    before = files_in(results)
    with pytest.raises(LowmemError, match=f"downloaded again, delete .*{COARSE}"):
        load_model("totalsegmentator_fastest", offline).served()
    assert files_in(results) == before


def test_mistyped_names_get_the_nearest(results):
    with pytest.raises(LowmemError, match="nearest one is 'kidney_left'"):
        load_model("totalsegmentator", {"structures": "kidny_left"})
    with pytest.raises(LowmemError, match="did you mean 'totalsegmentator_fast'"):
        load_model("totalsegmentator_fsat")


def test_a_structure_that_the_coarse_model_does_not_know_is_sought_in_the_whole_scan(results):
    models = [load_model("totalsegmentator_v3", {"structures": f"vertebrae_{name}"}) for name in ("L5", "L6")]
    assert [bool(model.foreign.region(model.settings_for_importer())) for model in models] == [True, False]


def test_stated_labels_choose_among_the_structures_and_change_no_network(tmp_path, results, offline):
    write_task(tmp_path, "totalsegmentator_fastest")
    plain, stated = (
        load_model("totalsegmentator_fastest", offline | more) for more in ({}, {"labels": "tumour,liver"})
    )
    served, own = stated.served().settings, {"labels", "structures"}
    assert served.model_dump(exclude=own) == plain.served().settings.model_dump(exclude=own)
    assert (list(served.labels), served.mask_labels) == (list(plain.served().settings.labels), {"liver": 2})
    assert list(stated.training_settings().labels) == ["tumour", "liver"]
