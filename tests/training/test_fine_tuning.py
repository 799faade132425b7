"""Train starts from an imported network, with its preprocessing and with labels matched by name."""

import numpy as np
import pytest
import torch

import lowmem
from lowmem import LowmemError
from lowmem.cli import main
from lowmem.models.checkpoint import read_checkpoint, write_checkpoint
from lowmem.models.foreign import Region
from lowmem.training.initial_weights import starting_network
from lowmem.training.rollback import kept_weights, serve_earlier_weights
from lowmem_app.tasks.infer import LowmemInferTask
from tests.support.helpers import read_with_itk, scripted_validation
from tests.support.imported import hand_made, load_imported, seeded_part
from tests.support.nnunet import write_results


@pytest.fixture
def imported(tmp_path):
    bones, _ = seeded_part(tmp_path, "rib,hip", 1)
    organs, _ = seeded_part(tmp_path, "spleen,aorta,liver", 2, axes="sar", mirror_axes="0,1", spacing="2,1.5,1.5")
    return hand_made("rib:4,hip:5,spleen:2,aorta:6,liver:1", bones, organs, mirroring=True)


def test_rows_of_the_head_are_matched_by_name_and_a_new_label_starts_as_absent(tmp_path, imported, monkeypatch):
    model = load_imported(monkeypatch, tmp_path, imported, labels="Liver,tumour,spleen").for_training()
    old, new = torch.load(imported.all_parts[1].files[0]), starting_network(model, model.training_settings()).conv
    assert torch.equal(new.weight, old["conv.weight"][[0, 3, 0, 1]])
    assert new.bias[2] < new.bias[0]


def test_a_new_label_under_a_sigmoid_starts_as_absent(tmp_path, monkeypatch):
    part, (old,) = seeded_part(tmp_path, "whole,core", 1, activation="sigmoid")
    model = load_imported(monkeypatch, tmp_path, hand_made("whole,core", part), labels="core,new,whole").for_training()
    patch = torch.rand(1, 1, 8, 8, 8)
    logits = starting_network(model, model.training_settings())(patch)
    torch.testing.assert_close(logits[:, [2, 0]], old(patch))
    assert logits[:, 1].max() < 0


def test_structures_are_the_labels_to_train_and_have_the_whole_models_values(tmp_path, imported, monkeypatch):
    settings = (
        load_imported(monkeypatch, tmp_path, imported, structures="liver,spleen").for_training().training_settings()
    )
    assert (settings.labels, settings.axes, settings.spacing) == ({"spleen": 2, "liver": 1}, "sar", (2, 1.5, 1.5))


@pytest.mark.parametrize("stated", [{}, {"labels": "rib,liver"}, {"structures": "hip,spleen"}])
def test_labels_of_several_networks_are_refused(tmp_path, imported, studies, monkeypatch, stated):
    with pytest.raises(LowmemError, match="Train needs a single network, and these labels belong to 2"):
        lowmem.train(load_imported(monkeypatch, tmp_path, imported, **stated), studies)


def test_a_cascade_is_refused(tmp_path, studies, monkeypatch):
    first, _ = seeded_part(tmp_path, "liver", 1)
    second, _ = seeded_part(tmp_path, "liver", 2, previous_stage=first, cascade_channels=1, resampling="nnunet")
    with pytest.raises(LowmemError, match="is a cascade"):
        lowmem.train(load_imported(monkeypatch, tmp_path, hand_made("liver", second)), studies)


@pytest.mark.slow
def test_fine_tuned_weights_stand_alone_and_the_imported_ones_can_be_restored(
    tmp_path, imported, studies, scan, monkeypatch
):
    stated = {"labels": "liver,spleen,kidney_right", "max_epochs": 1, "steps_per_epoch": 3}
    model = load_imported(monkeypatch, tmp_path, imported, **stated)
    files = {file: file.read_bytes() for part in imported.all_parts for file in part.files}
    before = lowmem.segment(scan, model, "before.nii", declared_values=True)
    scripted_validation(monkeypatch, 0.1, 0.9)
    assert lowmem.train(model, studies).published
    assert files == {file: file.read_bytes() for file in files}
    assert torch.load(model.published_path)["lowmem"]["format"] == 2
    trained = read_checkpoint(model.published_path).trained
    assert (trained["axes"], trained["intensity"], trained["mirror_axes"]) == ("sar", (-60, 90), ())

    after = lowmem.segment(scan, load_imported(monkeypatch, tmp_path, imported, **stated), "after.nii")
    assert (list(after.labels), after.weights) == (["liver", "spleen", "kidney_right"], model.published_path)
    assert not any("mirroring" in note for note in after.notes)
    alone = lowmem.segment(scan, lowmem.load_model(model.published_path, {"device": "cpu"}, "elsewhere"), "alone.nii")
    np.testing.assert_array_equal(read_with_itk(alone.path)[0], read_with_itk(after.path)[0])

    serve_earlier_weights(model)
    again = lowmem.segment(scan, model, "again.nii", declared_values=True)
    np.testing.assert_array_equal(read_with_itk(again.path)[0], read_with_itk(before.path)[0])


QUICK = {"max_epochs": 1, "steps_per_epoch": 1}


def publish_unchanged(model):
    """Publish what Train would start from, as it would after no steps."""
    model = model.for_training()
    settings = model.training_settings()
    write_checkpoint(model.published_path, starting_network(model, settings), settings, origin=model.origin())


def test_a_structure_can_be_added_after_a_train_and_none_is_lost(tmp_path, imported, scan, monkeypatch):
    publish_unchanged(load_imported(monkeypatch, tmp_path, imported, structures="liver,spleen"))
    model = load_imported(monkeypatch, tmp_path, imported, structures="liver,aorta")
    assert model.training_settings().labels == {"spleen": 2, "liver": 1, "aorta": 6}
    result = lowmem.segment(scan, model, "mask.nii")
    assert list(result.labels) == ["liver"]
    assert any("have not learnt aorta" in note for note in result.notes)
    with pytest.raises(
        LowmemError, match=r"have not learnt rib\. To run foreign itself, use 'lowmem restore --imported'"
    ):
        lowmem.segment(scan, model.with_request({"structures": "rib"}), "mask.nii")
    notes = lowmem.segment(scan, load_imported(monkeypatch, tmp_path, imported), "mask.nii").notes
    assert any("have not learnt rib, hip" in note for note in notes)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["imported", "chosen", "published"])
def test_weights_that_score_worse_are_not_published(tmp_path, imported, studies, monkeypatch, start):
    model = load_imported(monkeypatch, tmp_path, imported, structures="liver,spleen", **QUICK)
    if start != "imported":
        publish_unchanged(model)
    if start == "chosen":
        model = model.with_weights(model.published_path.rename(tmp_path / "chosen.pt"))
    if start == "published":
        model = model.with_request({"structures": "liver,spleen,aorta"})
    scripted_validation(monkeypatch, 0.9, 0.8 if start == "published" else 0.89)
    assert not lowmem.train(model, studies).published


def test_the_imported_weights_can_be_restored_whatever_the_structures(tmp_path, imported, monkeypatch):
    publish_unchanged(load_imported(monkeypatch, tmp_path, imported, labels="liver,tumour"))
    model = load_imported(monkeypatch, tmp_path, imported, labels="liver,tumour", structures="tumour")
    assert model.first_weights_path() in kept_weights(model)
    fine_tuned = model.published_path.read_bytes()
    assert main(["restore", "--imported", "--model", "foreign"]) == 0
    assert model.serves_foreign_weights
    assert kept_weights(model)[0].read_bytes() == fine_tuned


def test_labels_that_are_left_out_leave_the_paint_order(tmp_path, scan, monkeypatch):
    part, _ = seeded_part(tmp_path, "core,whole,enhancing", 1, activation="sigmoid")
    foreign = hand_made("core,whole,enhancing", part, painted=True, paint_order="whole,core,enhancing")
    publish_unchanged(model := load_imported(monkeypatch, tmp_path, foreign, structures="whole,core"))
    assert model.training_settings().paint_order == ("whole", "core")
    assert list(lowmem.segment(scan, model, "mask.nii").labels) == ["core", "whole"]
    alone = lowmem.load_model(model.published_path, app_dir="elsewhere").run_settings()
    assert (alone.painted, alone.paint_order) == (True, ("whole", "core"))


def test_only_fine_tuning_has_the_gentle_learning_rate(tmp_path, imported, monkeypatch):
    rates = [
        load_imported(monkeypatch, tmp_path, imported, **stated).training_settings().learning_rate
        for stated in ({}, {"pretrained": False}, {"learning_rate": 0.1})
    ]
    assert rates == [0.0003, 0.003, 0.1]


@pytest.mark.slow
def test_weights_from_another_model_of_the_same_name_are_neither_served_nor_replaced(tmp_path, scan, studies):
    first, second = (write_results(tmp_path / name, seed=seed, folds=(0, 1)) for seed, name in enumerate("AB"))
    publish_unchanged(model := lowmem.load_model(first, {"device": "cpu"}))
    for use in (lambda other: lowmem.segment(scan, other, "mask.nii"), lambda other: lowmem.train(other, studies)):
        with pytest.raises(LowmemError, match="was fine-tuned from another model"):
            use(lowmem.load_model(second))
    moved = lowmem.load_model(first.parent.rename(tmp_path / "moved") / first.name)
    assert moved.served().checkpoint.path == model.published_path
    assert (
        lowmem.load_model(tmp_path / "moved" / first.name / "fold_1").served().checkpoint.path == model.published_path
    )
    checkpoint = second / "fold_0" / "checkpoint_final.pth"
    assert lowmem.load_model(checkpoint).served().checkpoint.path == checkpoint


@pytest.mark.slow
def test_structures_that_no_label_holds_are_dropped_and_not_unlearnt_in_silence(tmp_path, studies, scan, monkeypatch):
    part, _ = seeded_part(tmp_path, "liver,spleen,kidney_right,brain", 1)
    model = load_imported(monkeypatch, tmp_path, hand_made("liver,spleen,kidney_right,brain", part), **QUICK)
    scripted_validation(monkeypatch, 0.1, 0.9, 0.1, 0.9)
    assert lowmem.train(model.with_request({"structures": "liver"}), studies).published
    assert lowmem.train(model, studies).published
    result = lowmem.segment(scan, model, "mask.nii")
    assert list(result.labels) == ["liver", "spleen", "kidney_right"]
    assert any("have not learnt brain" in note for note in result.notes)
    model.published_path.unlink()
    scripted_validation(monkeypatch, 0.1, 0.9)
    assert list(read_checkpoint(lowmem.train(model, studies).weights).trained["labels"]) == list(result.labels)


def test_a_structure_whose_value_is_taken_gets_a_free_one(tmp_path, imported, monkeypatch):
    publish_unchanged(load_imported(monkeypatch, tmp_path, imported, labels="spleen"))
    model = load_imported(monkeypatch, tmp_path, imported, structures="spleen,liver")
    assert model.training_settings().labels == {"spleen": 1, "liver": 7}


def test_run_says_which_stated_labels_are_yet_to_be_trained(tmp_path, imported, scan, monkeypatch):
    model = load_imported(monkeypatch, tmp_path, imported, labels="liver,tumour")
    assert any("does not know tumour" in note for note in lowmem.segment(scan, model, "mask.nii").notes)
    assert LowmemInferTask(model).config()["structures"] == ""
    with pytest.raises(LowmemError, match="knows none of the labels"):
        lowmem.segment(scan, load_imported(monkeypatch, tmp_path, imported, labels="tumour"), "mask.nii")
    assert main(["plan", "--model", "foreign", "--set", "labels=tumour", "--set", "device=cpu"]) == 0


def test_a_model_that_needs_a_coarse_one_is_refused(tmp_path, imported, monkeypatch):
    foreign = hand_made("rib,hip", imported.all_parts[0], coarse=Region(imported, ("liver",), 5))
    with pytest.raises(LowmemError, match="works only in the region"):
        load_imported(monkeypatch, tmp_path, foreign).for_training()
