"""A bundle is found as people keep it, is read as data, and is refused by name where it cannot be run."""

import copy
import json
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser

import lowmem
from benchmarks import bundle_configs as configs
from benchmarks.bundle_configs import ARGMAX, SIGMOID, SOFTMAX, THRESHOLD, invert, resampled, step, window
from lowmem.models.importers import bundle
from lowmem.models.importers.bundle_config import Config, Unread
from lowmem.models.importers.bundle_network import NETWORKS
from lowmem.networks.build import meta_network
from tests.support.bundles import UNET, tiny_bundle, tiny_config

TOUCH = "$__import__('pathlib').Path('touched').touch()"


def changed(place, value):
    """The tiny bundle's config, with another value at a place such as `inferer#overlap`."""
    parser = ConfigParser(copy.deepcopy(tiny_config()))
    parser[place] = value
    return parser.config


def settings_of(source, **settings):
    return lowmem.load_model(source, settings).run_settings()


def test_the_settings_are_the_configs(tmp_path):
    folder = tiny_bundle(tmp_path / "my bundle", names=("background", "Left Kidney", "left_kidney"))
    (folder / "LICENSE").write_text("\n      Apache License\n    Version 2.0, January 2004\n")
    model = lowmem.load_model(folder)
    settings = model.run_settings()
    assert (model.name, model.foreign.licence) == ("my_bundle", "Apache License 2.0")
    assert settings.labels == {"Left Kidney": 1, "left_kidney_2": 2}
    assert (settings.spacing, settings.roi_size, settings.intensity) == ((1.5, 1.5, 2), (16, 16, 16), (-57, 164))
    assert (settings.overlap, settings.blending, settings.padding) == (0.5, "constant", "zero")
    assert settings.restoring == "probabilities"
    assert pickle.loads(pickle.dumps(model)).run_settings() == settings


def test_a_bundle_is_the_same_however_it_is_kept(tmp_path):
    expected = settings_of(folder := tiny_bundle(tmp_path / "model" / "b_v1.2.3"))
    assert bundle.installed(tmp_path) == [folder]
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", folder.parent)
    for source in ("b_v1.2.3", "model/b_v1.2.3/", "./model", zipped, folder / "models" / "model.pt"):
        assert settings_of(source) == expected
    config = folder / "configs" / "inference.json"
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(json.dumps(tiny_config(), indent=1), encoding=encoding, newline="\r\n")
        assert settings_of(folder) == expected
    config.unlink()
    config.with_suffix(".yaml").write_text(yaml.safe_dump(tiny_config()), newline="\r\n")
    assert settings_of(folder) == expected


def test_other_weights_get_the_switch_that_loads_them(tmp_path):
    folder = tiny_bundle(tmp_path / "body", configs.whole_body(UNET, 16))
    lowres, tuned = (
        shutil.copy(folder / "models/model.pt", folder / "models" / name) for name in ("model_lowres.pt", "tuned.pt")
    )
    assert lowmem.load_model(lowres).name == "body_lowres"
    assert [settings_of(source).spacing[0] for source in (folder, lowres, tuned)] == [1.5, 3, 1.5]
    assert lowmem.load_model(folder, weights=lowres).run_settings().spacing[0] == 3
    assert settings_of(folder, weights=lowres).spacing[0] == 3
    assert lowmem.load_model(tuned).weights_path() == tuned


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("models/model.pt", "lacks its weights.*monai.bundle download --name b --version 1.2.3"),
        ("configs/inference.json", "has no configs/inference.json"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, message):
    (tiny_bundle(tmp_path / "b_v1.2.3") / name).unlink()
    with pytest.raises(lowmem.LowmemError, match=message):
        lowmem.load_model(tmp_path / "b_v1.2.3")


def test_a_disabled_loader_does_not_choose_the_weights(tmp_path):
    loader = tiny_config()["loader"] | {"load_path": "models/other.pt", "_disabled_": "@load_pretrain"}
    folder = tiny_bundle(tmp_path / "b", changed("evaluator#val_handlers", [loader]))
    assert lowmem.load_model(folder).weights_path() == folder / "models" / "model.pt"


def test_a_folder_of_several_bundles_is_refused(tmp_path):
    for name in "ab":
        tiny_bundle(tmp_path / "zoo" / name)
    with pytest.raises(lowmem.LowmemError, match="Name one of them: a, b"):
        lowmem.load_model(tmp_path / "zoo")


def test_references_macros_and_harmless_expressions_mean_what_they_do_in_monai(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({"train": {"steps": [1, "@side"]}}))
    content = {
        "side": 16,
        "flags": {"on": True, "copy": "@#on", "deep": [{"up": "$@####side + 1", "beside": "@###on"}]},
        "roi": "$[@side] * 3",
        "copied": "%roi",
        "from_file": "%other.json#train#steps",
        "joined": "$@roi + @from_file + [len(@roi), -1.5, None]",
        "chosen": "$'a' + 'b' if not @flags::on else (1, @roi[0] - 2)",
        "compared": "$@side == 16",
        "item": "@joined_list#1",
        "joined_list": ["x", "$monai.utils.CommonKeys.PRED"],
    }
    parser, config = ConfigParser(copy.deepcopy(content)), Config(tmp_path, content)
    for name in content:
        assert config.get(name) == json.loads(json.dumps(parser.get_parsed_content(name)))


@pytest.mark.parametrize(
    "content",
    [
        {"a": "@b", "b": "@a"},
        {"a": "@missing"},
        {"a": "%../outside.json#a"},
        {"a": "$[0] * 1000000000000"},
        {"a": "$9 ** 9 ** 9"},
        {"a": "$" + "(" * 1000},
        {"a": "@n40", "n0": "xx"} | {f"n{n + 1}": f"$@n{n} + @n{n}" for n in range(40)},
        {"a": "@n40", "n0": 9} | {f"n{n + 1}": f"$@n{n} * @n{n}" for n in range(40)},
    ],
)
def test_what_has_no_bounded_value_stays_unread(tmp_path, content):
    (tmp_path / "outside.json").write_text('{"a": 1}')
    assert isinstance(Config(tmp_path / "bundle", content).get("a"), Unread)


@pytest.mark.parametrize("content", [{"a": "%a"}, {"a": ["%a", "%a"]}])
def test_a_macro_without_an_end_is_refused(tmp_path, content):
    with pytest.raises(lowmem.LowmemError, match=r"nested too deeply|too many values"):
        Config(tmp_path, content).get("a")


BEFORE, AFTER = "preprocessing#transforms", "postprocessing#transforms"
LOAD, CHANNEL, ORIENT, SPACING = resampled(2)
CROP, ZSCORE = step("CropForegroundd", source_key="image"), step("NormalizeIntensityd")
LARGEST = step("KeepLargestConnectedComponentd", "pred")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (f"{BEFORE}#5", step("Resized", spatial_size=96), "has Resized"),
        (f"{BEFORE}#5", step("scripts.EnsureTyped"), "has scripts.EnsureTyped"),
        (f"{BEFORE}#5", CROP, "CropForegroundd after Spacingd"),
        (f"{BEFORE}#5", ZSCORE, "NormalizeIntensityd after ScaleIntensityRanged"),
        (f"{BEFORE}#5#dtype", "$torch.int16", "EnsureTyped with dtype=.torch.int16"),
        (f"{BEFORE}#3#mode", "nearest", "Spacingd with mode=nearest"),
        (f"{BEFORE}#3#min_pixdim", 1, "Spacingd with min_pixdim=1"),
        (f"{BEFORE}#3#pixdim", [1, 1, -1], "Spacingd with pixdim"),
        (f"{BEFORE}#0#reverse_indexing", True, "LoadImaged with reverse_indexing"),
        (BEFORE, [LOAD, SPACING, ORIENT], "Orientationd after Spacingd"),
        (BEFORE, [LOAD, ZSCORE, CROP], "CropForegroundd after NormalizeIntensityd"),
        (BEFORE, [LOAD, CROP, ZSCORE, SPACING], "NormalizeIntensityd after CropForegroundd"),
        (BEFORE, [LOAD, CROP | {"margin": 3}], "without allow_smaller"),
        ("inferer", {"_target_": "SimpleInferer"}, "its inferer is SimpleInferer"),
        ("inferer#padding_mode", "reflect", "padding_mode=reflect"),
        ("inferer#overlap", [0.5, 0.5, 0], "overlap"),
        ("inferer#roi_size", [96, 96, -1], "roi_size cannot be"),
        (AFTER, [SOFTMAX], "makes no mask"),
        (AFTER, [SOFTMAX, THRESHOLD], "threshold=0.5 after softmax"),
        (AFTER, [SIGMOID, THRESHOLD | {"threshold": 0.3}], "threshold=0.3"),
        (AFTER, [SIGMOID, THRESHOLD, step("Lambdad", "pred", func="$lambda x: x[[0]]")], "Lambdad with func"),
        (AFTER, [ARGMAX, step("FillHolesd", "pred")], "has FillHolesd"),
        (AFTER, [ARGMAX, LARGEST | {"applied_labels": 1}], "not all labels"),
        (AFTER, [ARGMAX, invert(nearest=True), LARGEST], "after an Invertd"),
        (f"{AFTER}#1#transform", {"_target_": "Compose"}, "undoes something else"),
        ("network_def#_target_", "FlexibleUNet", "its network FlexibleUNet"),
        ("network_def#spatial_dims", 2, "spatial_dims=2"),
        ("network_def#out_channels", 10**9, "out_channels=1000000000"),
        ("network_def#pretrained", True, "UNet with pretrained=True"),
        ("evaluator#prepare_batch", "$lambda batch: batch", "SupervisedEvaluator with prepare_batch"),
        ("evaluator#val_handlers", [{"_target_": "PostProcessing"}], "handler PostProcessing"),
        ("initialize", ["$@network.half()"], r"@network\.half\(\)"),
        ("weights_name", "../../model.pt", "outside the bundle's folder"),
    ],
)
def test_what_cannot_be_done_as_monai_does_is_refused_by_name(tmp_path, place, value, message):
    with pytest.raises(lowmem.LowmemError, match=message):
        lowmem.load_model(tiny_bundle(tmp_path / "b", changed(place, value)))


@pytest.mark.parametrize(
    ("steps", "intensity"),
    [
        ([LOAD, step("ScaleIntensityd"), SPACING], "0.0,100.0,percentiles,to,0.0,1.0"),
        ([LOAD, step("ScaleIntensityd"), SPACING, ZSCORE], "zscore"),
        ([LOAD, window(0, 9) | {"b_min": -1}, ZSCORE | {"subtrahend": 1, "divisor": 2}], "0.0,9.0,to,-1.0,0.0"),
        ([LOAD, window(0, 9) | {"b_min": -1}, step("ScaleIntensityd", maxv=2)], "0.0,9.0,to,0.0,2.0,stretch"),
        ([LOAD, ZSCORE | {"subtrahend": 10, "divisor": 2}], "0.0,1.0,unclipped,to,-5.0,-4.5"),
        (
            [LOAD, ZSCORE, step("GaussianSmoothd", sigma=0.4), step("ScaleIntensityd")],
            "zscore,smooth,stretch,to,0.0,1.0",
        ),
        ([LOAD, window(0, 9) | {"_disabled_": "true"}, window(0, 1) | {"keys": "label"}], "none"),
        (
            [
                LOAD,
                {
                    "_target_": "Compose",
                    "transforms": [window(0, 9) | {"_target_": "monai.transforms.ScaleIntensityRangeD"}],
                },
            ],
            (0, 9),
        ),
    ],
)
def test_intensity_steps_become_one_recipe(tmp_path, steps, intensity):
    assert settings_of(tiny_bundle(tmp_path / "b", changed(BEFORE, steps))).intensity == intensity


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("network", TOUCH),
        ("network_def#norm", TOUCH),
        ("network_def#norm", f'$"{TOUCH}"'),
        ("network_def#norm", {"_target_": "builtins.open", "file": "touched", "mode": "w"}),
        ("network_def#_target_", "own_code.UNet"),
        ("weights_name", TOUCH),
        (f"{BEFORE}#3#pixdim", f"$[1, 1, 1] if {TOUCH[1:]} else [2, 2, 2]"),
        (f"{BEFORE}#5", step("Lambdad", func=TOUCH)),
        (f"{BEFORE}#0#reader", "own_code.Reader"),
        (f"{AFTER}#0#other", TOUCH),
        ("dataset#_target_", "own_code.Dataset"),
    ],
)
def test_code_that_the_mask_depends_on_is_refused_and_not_run(tmp_path, monkeypatch, place, value):
    Path("own_code.py").write_text(TOUCH[1:])
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(lowmem.LowmemError, match="cannot be run here"):
        lowmem.load_model(tiny_bundle(tmp_path / "b", changed(place, value)))
    assert not Path("touched").exists()


def test_other_code_is_not_run_either(tmp_path, scan):
    config = tiny_config() | {"imports": [TOUCH], "device": TOUCH, "scans": TOUCH, "run": [TOUCH, "$@evaluator.run()"]}
    model = lowmem.load_model(tiny_bundle(tmp_path / "b", config), {"device": "cpu"})
    assert lowmem.segment(scan, model, tmp_path / "mask.nii.gz").path.is_file()
    assert not Path("touched").exists()


class Touching:
    def __reduce__(self):
        return open, ("touched", "w")


def test_a_pickle_in_the_weights_is_not_run(tmp_path, scan):
    torch.save({"model": Touching()}, tiny_bundle(tmp_path / "b") / "models" / "model.pt")
    with pytest.raises(lowmem.LowmemError, match="cannot be read as weights"):
        lowmem.segment(scan, lowmem.load_model(tmp_path / "b"), tmp_path / "mask.nii.gz")
    assert not Path("touched").exists()


_ARGUMENTS = {
    "AttentionUnet": {"spatial_dims": 3, "channels": [4, 8], "strides": [2]},
    "BasicUNet": {"features": [4] * 6},
    "DynUNet": {"spatial_dims": 3, "kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]},
    "MedNeXt": {"init_filters": 4},
    "SwinUNETR": {"feature_size": 12},
    "UNet": UNET,
    "UNETR": {"img_size": 64, "hidden_size": 24, "mlp_dim": 24, "feature_size": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_each_listed_network_takes_the_weights_that_monai_saves(tmp_path, name):
    spec = _ARGUMENTS.get(name, {}) | {"_target_": name, "in_channels": 1, "out_channels": 3}
    state = configs.seeded_network(spec).state_dict()
    old = {"UNETR": {"pos_embed": "conv"}, "VNet": {"dropout_prob": 0.5}}.get(name, {})
    served = lowmem.load_model(configs.write_bundle(tmp_path, configs.spleen(spec | old, 64), state, ())).served()
    assert served.settings.labels == {"label_1": 1, "label_2": 2}
    assert not served.checkpoint.mismatched_tensors(meta_network(served.settings))


def places_in(value, place=()):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        yield (*place, key)
        yield from places_in(each, (*place, key))


@pytest.mark.slow
def test_a_config_with_any_value_in_any_place_is_read_or_refused(tmp_path):
    folder, random, refused = tiny_bundle(tmp_path / "b"), np.random.default_rng(0), 0
    values = [
        None,
        True,
        0,
        -1,
        10**400,
        float("nan"),
        "",
        "x",
        "@",
        "%",
        "$",
        "$[][0]",
        "@network",
        [],
        [[]],
        {},
        {"a": 1},
    ]
    shapes = [shape(UNET, [16] * 3) for shape in (configs.whole_body, configs.brats, configs.prostate)]
    shapes.append(changed(BEFORE, [LOAD, window(0, 9), CROP, SPACING]))
    for _ in range(150):
        config = container = copy.deepcopy(shapes[random.integers(len(shapes))])
        *way, key = (places := list(places_in(config)))[random.integers(len(places))]
        for each in way:
            container = container[each]
        container[key] = values[random.integers(len(values))]
        (folder / "configs" / "inference.json").write_text(json.dumps(config))
        refused += 1
        with suppress(lowmem.LowmemError):
            bundle.find(str(folder), tmp_path)
            refused -= 1
    assert 30 < refused < 140


def test_other_weights_get_their_own_config_or_a_warning(tmp_path):
    folder = tiny_bundle(tmp_path / "b")
    other = shutil.copy(folder / "models/model.pt", folder / "models/low.pt")
    assert any("runs as model.pt does, at 1.5,1.5,2.0 mm" in note for note in lowmem.load_model(other).served().notes)
    patch = folder / "configs/inference_low.json"
    steps = changed("preprocessing#transforms", [*resampled([3, 3, 3]), window(-57, 164)])["preprocessing"]
    patch.write_text(json.dumps({"weights_name": "low.pt", "preprocessing": steps}))
    served = lowmem.load_model(other).served()
    assert (served.settings.spacing, served.notes) == ((3, 3, 3), [])
    patch.write_text(json.dumps({"weights_name": "low.pt", "preprocessing#transforms#3#pixdim": [3, 3, 3]}))
    with pytest.raises(lowmem.LowmemError, match="changes preprocessing#transforms#3#pixdim"):
        lowmem.load_model(other)


@pytest.mark.parametrize(
    ("last", "names", "labels"),
    [
        ([SIGMOID, THRESHOLD], "background,a,b,c", "a,b,c"),
        ([SIGMOID, THRESHOLD], "a,b,c", "a,b,c"),
        ([ARGMAX], "a,b", "a,b"),
        ([ARGMAX], "air,a,b", "a,b"),
        ([ARGMAX], "background,a,b,c", "label_1,label_2"),
    ],
)
def test_names_go_to_the_outputs_that_their_number_calls_for(tmp_path, last, names, labels):
    folder = tiny_bundle(tmp_path / "b", changed("postprocessing#transforms", last), names.split(","))
    assert list(settings_of(folder).labels) == labels.split(",")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("run", [{"_target_": "scripts.Other"}], "it runs scripts.Other"),
        ("loader#load_dict", {"ema": "@network"}, "'ema'"),
    ],
)
def test_what_a_bundle_runs_or_loads_in_another_way_is_refused(tmp_path, place, value, message):
    with pytest.raises(lowmem.LowmemError, match=message):
        lowmem.load_model(tiny_bundle(tmp_path / "b", changed(place, value)))


def test_steps_and_bounds_without_effect_in_monai_have_none_here(tmp_path):
    config = tiny_config()
    config["postprocessing"]["transforms"].append(step("KeepLargestConnectedComponentd", "pred"))
    config["preprocessing"]["transforms"] = [
        *resampled([2, 2, 2]),
        step("ScaleIntensityRanged", a_min=0, a_max=9, b_min=-1),
    ]
    settings = settings_of(tiny_bundle(tmp_path / "b", config))
    assert (settings.largest_cc, settings.intensity) == (False, "0.0,9.0,unclipped")
