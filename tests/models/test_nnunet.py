"""An nnU-Net model is found as people pass it around, and whatever cannot be run as nnU-Net does is refused."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import lowmem
from lowmem.errors import LowmemError
from lowmem.models.importers.nnunet import find, results_part
from lowmem.settings.schema import Settings
from tests.support.nnunet import write_results

SMALLEST = {"features": (2, 2), "convolutions": 1}
NETWORK = ("configurations", "3d_fullres", "architecture")
ARGUMENTS = (*NETWORK, "arch_kwargs")


@pytest.fixture
def folder(tmp_path):
    return write_results(tmp_path / "my résults", **SMALLEST)


def edit(file, *keys, to):
    content = inner = json.loads(file.read_bytes())
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = to
    file.write_text(json.dumps(content))


def edit_checkpoint(file, change):
    content = torch.load(file, weights_only=False)
    torch.save(content | change(content), file)


def part_of(source, **settings):
    (part,) = find(str(source), Path()).parts(Settings(**settings))
    return part


def names_of(part):
    return [f"{file.parent.name}/{file.name}" for file in part.files]


def test_the_model_is_found_from_above_from_within_and_by_a_relative_path(folder, tmp_path):
    shutil.copytree(folder, folder.parent / "predictions", ignore=shutil.ignore_patterns("fold_*"))
    expected, inner = part_of(folder), folder / "fold_0"
    sources = [f"{folder}/", folder.parent, folder.parents[1], inner, inner / "checkpoint_final.pth", inner / ".."]
    for source in (*sources, folder.relative_to(tmp_path)):
        assert part_of(source) == expected
        assert lowmem.load_model(source).name == "Dataset001_Organs_3d_fullres"
    assert pickle.loads(pickle.dumps(find(str(folder), Path()))).parts(Settings()) == (expected,)


def test_other_things_are_left_to_other_importers(tmp_path):
    torch.save({"weight": torch.ones(1)}, "other.pth")
    with zipfile.ZipFile("bundle.zip", "w") as zipped:
        zipped.writestr("configs/inference.json", "{}")
    for source in ("", "liver", "x" * 5000, "~nobody-at-all/model", str(tmp_path), "other.pth", "bundle.zip"):
        assert find(source, Path()) is None
    assert not (tmp_path / "default-cache").exists()


@pytest.mark.parametrize("levels", [0, 1, 2, 3])
def test_a_zip_is_unpacked_into_the_cache(folder, tmp_path, levels):
    root = [folder, *folder.parents][levels]
    (given := tmp_path / "given").mkdir()
    with zipfile.ZipFile(given / "Model 1.ZIP", "w") as zipped:
        for file in filter(Path.is_file, folder.rglob("*")):
            zipped.write(file, file.relative_to(root))
            zipped.writestr(f"__MACOSX/._{file.name}", "")
    part = part_of(given / "Model 1.ZIP")
    assert part.trained == part_of(folder).trained
    assert part.files[0].is_relative_to(tmp_path / "default-cache")
    assert [file.name for file in given.iterdir()] == ["Model 1.ZIP"]
    assert lowmem.load_model(given / "Model 1.ZIP").name == "Dataset001_Organs_3d_fullres"


def test_a_cut_zip_is_named(folder):
    archive = Path(shutil.make_archive("model", "zip", folder))
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(LowmemError, match=r"model\.zip is cut"):
        lowmem.load_model(archive)


def test_several_models_are_listed_and_have_names_of_their_own(folder):
    others = [{"trainer": "nnUNetTrainer_5epochs"}, {"plans_name": "nnUNetResEncUNetMPlans"}, {"configuration": "x"}]
    folders = [folder, *(write_results(folder.parents[1], **SMALLEST | other) for other in others)]
    with pytest.raises(LowmemError, match="several nnU-Net models") as error:
        lowmem.load_model(folder.parent)
    assert all(str(each) in str(error.value) for each in folders)
    assert len({lowmem.load_model(each).name for each in folders}) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_has_saved_and_a_renamed_folder_give_the_same_settings(folder, encoding):
    edit(folder / "dataset.json", "labels", to={"background": "0", "Läsion: 1": "1", "2": [2], "no": 3.0, "again": 3})
    expected = part_of(folder).trained
    assert expected["labels"] == {"Läsion: 1": 1, "2": 2, "no": 3}
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=1, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert part_of(folder.rename(folder.with_name("from a colleague"))).trained == expected


@pytest.mark.parametrize(
    ("channels", "modality"), [(["ct"], "CT"), (["T1", "t1ce", "T2w", "FLAIR"], "MR"), (["CT", "PET"], ""), (["x"], "")]
)
def test_the_modality_comes_from_the_channels(tmp_path, channels, modality):
    settings = lowmem.load_model(write_results(tmp_path, channels=channels, **SMALLEST)).run_settings()
    assert (settings.modality, settings.channels) == (modality, len(channels))


@pytest.mark.parametrize(
    ("present", "asked", "used", "is_noted"),
    [
        ((0, 1, 2, 3, 4, 5, "all"), "", (0, 1, 2, 3, 4), False),
        ((0, 1, 3), "", (0, 1, 3), True),
        ((0, 1, 3), "3,0", (3, 0), False),
        ((2,), "", (2,), False),
        (("all",), "", ("all",), False),
    ],
)
def test_folds(tmp_path, present, asked, used, is_noted):
    part = part_of(write_results(tmp_path, folds=present, **SMALLEST), folds=asked)
    assert names_of(part) == [f"fold_{fold}/checkpoint_final.pth" for fold in used]
    assert len(part.notes) == is_noted


def test_a_missing_fold_is_named_with_those_that_there_are(tmp_path):
    folder = write_results(tmp_path, folds=(0, 2), **SMALLEST)
    assert names_of(part_of(folder / "fold_2")) == ["fold_2/checkpoint_final.pth"]
    with pytest.raises(LowmemError, match=r"no fold_1/checkpoint_final\.pth\. Set 'folds' to some of 0, 2\."):
        lowmem.load_model(folder, {"folds": "0,1"})


def test_the_best_checkpoint_stands_in_for_a_missing_final_one(folder):
    final, best = folder / "fold_0" / "checkpoint_final.pth", folder / "fold_0" / "checkpoint_best.pth"
    shutil.copyfile(final, best)
    assert (part_of(folder).files, part_of(best).files, part_of(best).notes) == ((final,), (best,), ())
    final.unlink()
    assert part_of(folder).files == (best,)
    assert "checkpoint_best.pth is used" in lowmem.load_model(folder).served().notes[0]


def test_a_cut_checkpoint_is_named_and_the_other_folds_still_run(tmp_path):
    folder = write_results(tmp_path, folds=(0, 1), **SMALLEST)
    file = folder / "fold_1" / "checkpoint_final.pth"
    whole = file.read_bytes()
    for length in (0, 3, len(whole) // 2, len(whole) - 30):
        file.write_bytes(whole[:length])
        with pytest.raises(LowmemError, match=r"fold_1.checkpoint_final\.pth cannot be read .* cut"):
            lowmem.load_model(folder)
    assert lowmem.load_model(folder, {"folds": 0}).served().checkpoint.path.parent.name == "fold_0"


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("plans.json", r"no plans\.json"),
        ("dataset.json", r"dataset\.json is missing"),
        ("fold_0", "no weights"),
        ("fold_0/checkpoint_final.pth", "No fold has one"),
    ],
)
def test_a_missing_file_is_named(folder, missing, message):
    (folder / missing).rename("gone")
    with pytest.raises(LowmemError, match=message):
        lowmem.load_model(folder)


def test_a_checkpoint_by_itself_and_a_model_of_the_first_version_are_explained(folder, tmp_path):
    with pytest.raises(LowmemError, match="needs its whole results folder"):
        lowmem.load_model(shutil.copy(folder / "fold_0" / "checkpoint_final.pth", tmp_path))
    (old := tmp_path / "v1" / "3d_fullres" / "Task004" / "nnUNetTrainerV2__nnUNetPlansv2.1").mkdir(parents=True)
    (old / "plans.pkl").touch()
    for source in (old, old.parent, shutil.make_archive("old", "zip", tmp_path / "v1")):
        with pytest.raises(LowmemError, match="nnU-Net v1"):
            lowmem.load_model(source)


@pytest.mark.parametrize(
    ("keys", "value", "named"),
    [
        (("label_manager",), "MyLabels", "label manager 'MyLabels'"),
        (("image_reader_writer",), "Tiff3DIO", "'Tiff3DIO'"),
        (("transpose_forward",), [0, 0, 1], "transpose_forward"),
        (("foreground_intensity_properties_per_channel", "0"), {"mean": 1}, "std"),
        (("configurations",), {"2d": {}}, "lacks the configuration '3d_fullres'. It has 2d"),
        ((*NETWORK[:2], "inherits_from"), "3d_fullres", "inherits from itself"),
        ((*NETWORK[:2], "preprocessor_name"), "MyPreprocessor", "'MyPreprocessor'"),
        ((*NETWORK[:2], "normalization_schemes"), ["PETNormalization"], "'PETNormalization'"),
        ((*NETWORK[:2], "normalization_schemes"), [], "channel 0"),
        ((*NETWORK[:2], "resampling_fn_data"), "resample_torch_fornnunet", "'resample_torch_fornnunet'"),
        ((*NETWORK[:2], "resampling_fn_data_kwargs", "order"), 1, "order=1"),
        ((*NETWORK[:2], "resampling_fn_data_kwargs", "order"), "3", "order='3'"),
        ((*NETWORK[:2], "resampling_fn_data_kwargs", "mode"), "x", "mode='x'"),
        ((*NETWORK[:2], "resampling_fn_probabilities_kwargs"), {"order": 1}, "force_separate_z=False"),
        ((*NETWORK[:2], "patch_size"), [2**20] * 3, "roi_size"),
        ((*NETWORK[:2], "spacing"), [1, 1], "differ in length"),
        ((*NETWORK, "network_class_name"), "dynamic_network_architectures.architectures.primus.Primus", "'Primus'"),
        ((*NETWORK, "network_class_name"), "mine.PlainConvUNet", "'mine.PlainConvUNet'"),
        ((*ARGUMENTS, "nonlin"), "mine.Activation", "'mine.Activation'"),
        ((*ARGUMENTS, "conv_op"), "torch.nn.ConvTranspose3d", "'ConvTranspose3d'"),
        ((*ARGUMENTS, "norm_op_kwargs", "device"), "cuda", "'device'"),
        ((*ARGUMENTS, "attention"), True, "'attention'"),
        ((*ARGUMENTS, "conv_bias"), "$open('sprung', 'w')", "not plain data"),
        ((*ARGUMENTS, "conv_bias"), {"_target_": "pathlib.Path"}, "not plain data"),
        ((*ARGUMENTS, "features_per_stage"), [10**9] * 2, "past the limit"),
        ((*ARGUMENTS, "features_per_stage"), [60000] * 2, "does not fit"),
    ],
    ids=lambda value: str(value[-1] if isinstance(value, tuple) else value)[:30],
)
def test_what_cannot_be_done_as_planned_is_refused_by_name(folder, keys, value, named):
    edit(folder / "plans.json", *keys, to=value)
    with pytest.raises(LowmemError, match=r"plans\.json") as error:
        lowmem.load_model(folder)
    assert named in str(error.value)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("labels", "named"),
    [
        ({"background": 0, "a": 1, "b": 5, "c": 6}, "without a gap"),
        ({"background": 0, "a": [1, 2], "b": 2}, "regions_class_order"),
        ({"background": 0, "a": 1}, "does not fit"),
        ({"0": "background", "1": "a"}, "not as nnU-Net v2 writes it"),
    ],
)
def test_labels_that_cannot_be_the_networks_are_refused(folder, labels, named):
    edit(folder / "dataset.json", "labels", to=labels)
    with pytest.raises(LowmemError, match=r"dataset\.json") as error:
        lowmem.load_model(folder)
    assert named in str(error.value)


def test_any_value_in_any_place_of_the_plans_is_read_or_refused_plainly(folder):
    def places(content, keys=()):
        for key in content if isinstance(content, dict) else range(len(content)) if isinstance(content, list) else ():
            yield (*keys, key)
            yield from places(content[key], (*keys, key))

    random, values, refused = np.random.default_rng(0), [None, -1, 0.5, 1e999, 10**30, "", "x", [], [[]], {}, True], 0
    for file in (folder / "plans.json", folder / "dataset.json"):
        whole = file.read_bytes()
        for keys in places(json.loads(whole)):
            edit(file, *keys, to=values[random.integers(len(values))])
            try:
                part_of(folder)
            except LowmemError:
                refused += 1
            file.write_bytes(whole)
    assert refused > 50


def test_a_configuration_inherits_through_several_others(folder):
    expected = part_of(folder).trained | {"spacing": (3.0, 2.0, 1.0)}
    base = json.loads((folder / "plans.json").read_bytes())["configurations"]["3d_fullres"] | {"patch_size": [8] * 3}
    middle = {"inherits_from": "base", "spacing": [3, 2, 1], "patch_size": [4] * 3}
    last = {"inherits_from": "middle", "patch_size": [16] * 3}
    edit(folder / "plans.json", "configurations", to={"base": base, "middle": middle, "3d_fullres": last})
    assert part_of(folder).trained == expected


def test_a_custom_trainer_is_accepted_if_its_weights_fit(folder):
    file, expected = folder / "fold_0" / "checkpoint_final.pth", part_of(folder).trained
    edit_checkpoint(file, lambda _: {"trainer_name": "MyTrainer"})
    assert part_of(folder).trained == expected
    edit_checkpoint(file, lambda old: {"network_weights": old["network_weights"] | {"gate": torch.ones(1)}})
    with pytest.raises(LowmemError, match=r"such as gate\. If its trainer MyTrainer builds"):
        part_of(folder)


def test_a_model_that_was_trained_without_mirroring_makes_one_pass(tmp_path):
    assert lowmem.load_model(write_results(tmp_path, mirror_axes=None, **SMALLEST)).run_settings().flips == [()]


def test_a_cascade_needs_its_first_stage_beside_it(tmp_path):
    second = write_results(tmp_path, configuration="3d_cascade_fullres", previous_stage="3d_lowres", **SMALLEST)
    with pytest.raises(LowmemError, match="beside it, as nnUNetTrainer__nnUNetPlans__3d_lowres"):
        results_part(second)
    other = write_results(tmp_path, configuration="3d_lowres", trainer="Other", labels=["a", "b", "c"], **SMALLEST)
    with pytest.raises(LowmemError, match="has other labels"):
        results_part(second)
    first = write_results(tmp_path, configuration="3d_lowres", **SMALLEST)
    assert results_part(second).previous_stage == results_part(first) != results_part(other)
    write_results(tmp_path, configuration="3d_lowres", previous_stage="3d_cascade_fullres", **SMALLEST)
    with pytest.raises(LowmemError, match="more than two stages"):
        results_part(second)
