"""A foreign model is never mixed up with another one, or with a model of the user's."""

import json
from dataclasses import replace

import pytest

import lowmem
from lowmem import LowmemError
from lowmem.cli import main
from lowmem_app.conf import models_from_conf
from lowmem_app.tasks.options import requested_settings
from tests.support.helpers import make_model, publish_random_weights
from tests.support.nnunet import write_results

FINAL = "fold_0/checkpoint_final.pth"


@pytest.mark.parametrize("how", ["weights", "ensemble"])
@pytest.mark.parametrize(
    ("other", "named"),
    [({"dataset": "Dataset002_Other"}, "data set"), ({"configuration": "3d_lowres"}, "configuration")],
)
def test_a_checkpoint_of_another_model_is_refused_though_it_fits(tmp_path, how, other, named):
    own, stranger = write_results(tmp_path, folds=(0, 1)), write_results(tmp_path, **other)
    with pytest.raises(LowmemError, match=f"differ in their {named}"):
        lowmem.load_model(own, {how: str(stranger / FINAL)}).served()
    assert lowmem.load_model(own, {how: str(own / "fold_1/checkpoint_final.pth"), "folds": 0}).served()


def test_a_folder_that_has_gained_a_label_is_not_served_with_its_old_ones(tmp_path):
    model = lowmem.load_model(write_results(tmp_path, labels=["a", "b"]))
    write_results(tmp_path, labels=["a", "b"], seed=1)
    assert list(model.served().settings.labels) == ["a", "b"]
    write_results(tmp_path, labels=["a", "b", "tumour"])
    with pytest.raises(LowmemError, match="have changed since they were read"):
        model.served()


def test_a_cascade_has_a_plan_for_run_alone(tmp_path, capsys):
    write_results(tmp_path, configuration="3d_lowres")
    cascade = write_results(tmp_path, configuration="3d_cascade_fullres", previous_stage="3d_lowres")
    assert main(["plan", "--model", str(cascade), "--json", "--set", "device=cpu"]) == 0
    plans = json.loads(capsys.readouterr().out)
    assert plans["run"]["fits"]
    assert "is a cascade" in plans["train"]["refusal"]


def test_a_new_name_stays_one_beside_a_folder_or_a_task_of_that_name(tmp_path):
    write_results(tmp_path / "kidneys")
    assert lowmem.load_model("kidneys", {"labels": "a,b"}).is_new_name
    assert lowmem.load_model("./kidneys", {"labels": "a,b"}).serves_foreign_weights
    for name in ("my_totalsegmentator", "totalsegmentator"):
        publish_random_weights(
            make_model(tmp_path, name, spacing=2) if name[0] == "m" else replace(make_model(tmp_path), name=name)
        )
        assert lowmem.load_model(name).is_new_name


def test_a_model_file_says_that_the_folder_which_it_extends_is_gone(tmp_path):
    (tmp_path / "m.yaml").write_text("extends: Results/Dataset004")
    with pytest.raises(LowmemError, match=r"Dataset004, where there is no nnU-Net model"):
        lowmem.load_model("m.yaml")


def test_downloads_are_turned_off_for_every_model_of_a_server(tmp_path):
    models = models_from_conf({"models": "segmentation,totalsegmentator", "use_pretrained_model": "false"}, tmp_path)
    assert [model.configured.use_pretrained_model for model in models.values()] == [False, False]


def test_a_clients_own_keys_are_not_taken_for_the_settings_of_imported_models():
    request = dict.fromkeys(["action", "annotation", "folder", "margin", "sampling", "zoom", "structures"], "a")
    assert requested_settings(request) == {"structures": "a"}


def test_a_folder_with_the_name_of_a_task_changes_nothing(tmp_path):
    (tmp_path / "totalsegmentator_fast").mkdir()
    (tmp_path / "m.yaml").write_text("extends: totalsegmentator_fast")
    for name, stated in [("totalsegmentator_fast", {"labels": "liver"}), ("m.yaml", {})]:
        assert lowmem.load_model(name, stated).find_again().name == "totalsegmentator_fast"
