"""Model files, flags and requests are read as people type them, and refused past their limits."""

import functools
import json

import numpy as np
import pytest
import torch

import lowmem
from lowmem import LowmemError, load_model
from lowmem.models.checkpoint import read_checkpoint, write_checkpoint
from lowmem.models.networks import load_network
from lowmem.networks.build import build_network, meta_network
from lowmem.settings.schema import NAMES
from lowmem.settings.yaml_reader import read_yaml
from tests.networks.user_network import OWN
from tests.support.helpers import TINY_NETWORK, make_model, publish_random_weights, read_with_itk


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "m.yaml").write_bytes(text.encode(encoding))
        return load_model(tmp_path / "m.yaml")

    return load


ON_ONE_LINE = [
    "[liver:2, spleen:1]",
    "[liver: 2, spleen: 1]",
    "['liver: 2', 'spleen: 1']",
    "[liver=2, spleen = 1]",
    "[background, liver:2, spleen: 1]",
    "[background:0, liver:02, spleen:1.0]",
    "{liver:2, spleen:1}",
    "{liver=2, spleen: '1'}",
    "liver:2,spleen:1",
    "liver=2, spleen=1,",
    "liver:2 spleen:1",
    "liver=2;spleen=1",
    "liver：2, spleen：1",
]
ON_SEVERAL = [
    "- liver: 2\n- spleen: 1",
    "- liver:2\n- spleen:1",
    "  liver:2\n  spleen:1",
    "\tliver:\t2\n\tspleen:\t1\t",
]


@pytest.mark.parametrize("text", [*ON_ONE_LINE, *(f"\n{lines}" for lines in ON_SEVERAL)])
def test_every_spelling_of_a_labels_value_keeps_it_with_its_organ(load, text):
    assert list(load(f"labels: {text}").configured.labels.items()) == [("liver", 2), ("spleen", 1)]
    if text in ON_ONE_LINE:  # as --set and --conf give it
        assert list(load_model("m", {"labels": text}).configured.labels.items()) == [("liver", 2), ("spleen", 1)]


@pytest.mark.parametrize("seed", range(20))
def test_labels_survive_any_mix_of_spellings(load, seed):
    random = np.random.default_rng(seed)
    names = random.permutation(["liver", "left kidney", "rib 3", "L5", "hépar", "T1_tumour"]).tolist()
    labels = dict(zip(names, (1 + random.choice(300, len(names), replace=False)).tolist(), strict=True))
    signs, widths = [":", ": ", ":\t", "=", " = ", " : "], [1, 3]
    items = [f"{name}{random.choice(signs)}{value:0{random.choice(widths)}}" for name, value in labels.items()]
    for text in (f"[{', '.join(items)}]", f"{{{', '.join(items)}}}", "".join(f"\n  - {item}" for item in items)):
        assert list(load(f"labels: {text}").configured.labels.items()) == list(labels.items())


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("{liver, spleen}", {"liver": 1, "spleen": 2}),
        ("\n  liver\n  left kidney", {"liver": 1, "left kidney": 2}),
        ("[rib 2, rib 1, 'zone: 1 left']", {"rib 2": 1, "rib 1": 2, "zone: 1 left": 3}),
        ("{'ratio 1:2': 5}", {"ratio 1:2": 5}),
        ("['1: liver', '2: spleen']", {"1: liver": 1, "2: spleen": 2}),
        ("[HU>=130, SUV <= 2.5, heart]", {"HU>=130": 1, "SUV <= 2.5": 2, "heart": 3}),
        ("[Gleason 3+3=6, Gleason 3 + 4 = 7]", {"Gleason 3+3=6": 1, "Gleason 3 + 4 = 7": 2}),
        ("[HU>=130:4, Gleason 3+4=7:2, Gleason 4+3:1]", {"HU>=130": 4, "Gleason 3+4=7": 2, "Gleason 4+3": 1}),
    ],
)
def test_names_stay_names(load, text, labels):
    assert load(f"labels: {text}").configured.labels == labels


def test_null_turns_off_inherited_clicks(load):
    assert load("extends: deepedit\nclicks: null").configured.clicks == "none"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels: [liver:2, spleen]", "'spleen' has no value, but others have"),
        ("labels: [2:liver, 1:spleen]", "name must come before its value"),
        ("labels: [liver:2, spleen:2]", "only once"),
        ("labels: [liver:-2, spleen:1.5]", "whole number"),
        ("labels:\n  - liver\n\t- spleen", "line 2.*not indented like it"),
        ("labels:\n\tliver: 2\n  spleen: 1", "line 3.*Tabs and spaces are mixed"),
        ("labels: [a]\n\tspacing: 2", "line 2.*indented with a tab"),
        ("labels: [a]\nspacing:2\nseed: 1", "line 2.*as in 'spacing: 2'"),
        ("labels: [a]\ndescription: CT: liver", "line 2.*in quotes"),
        ('labels: [a]\nweights: "C:\\Users\\w.pt"', "line 2.*single quotes"),
        ("```yaml\nlabels: [a]\n```", "line 1.*backticks"),
        ("labels: [a]\nspacng:", "no setting 'spacng'"),
        ("labels:", "no labels"),
        ("labels: [a]\nseed: !!bool maybe", "tag"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(load, text, message):
    with pytest.raises(LowmemError, match=message):
        load(text)


def test_a_key_that_is_left_empty_is_not_stated(load, tmp_path):
    empty = "".join(f"{name}:\n" for name in NAMES if name != "clicks")
    assert load(f"extends: Deepedit\n{empty}").configured == load("extends: deepedit").configured
    (tmp_path / "p.yaml").write_text("description:\nlargest-cc:\nstages: deepgrow_3d, deepgrow_2d")
    assert [stage.name for stage in lowmem.load_pipeline("p.yaml").stages] == ["deepgrow_3d", "deepgrow_2d"]


def test_tabs_separate_and_a_description_is_any_text(load):
    settings = load("labels:\t[a,\tb]\t# two\nspacing:\t2\t\n\t\ndescription: 2024-05-01\nmerged: 'x\ty'").configured
    assert (list(settings.labels), settings.spacing) == (["a", "b"], (2, 2, 2))
    assert (settings.description, settings.merged) == ("2024-05-01", "x\ty")
    assert load("labels: [a]\ndescription: 12:30").configured.description == "12:30"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding(load, encoding):
    assert list(load("\ufefflabels: [肝臓, hépar]", encoding).configured.labels) == ["肝臓", "hépar"]


@pytest.mark.parametrize(
    "network",
    [
        "{init_filters: '8', use_conv_final: 'false', dropout_prob: 1e-1, blocks_down: ['1', 2], "
        "act: [prelu, {init: '1'}]}",
        "{init_filters:8, use_conv_final=No, dropout_prob: '0.1', blocks_down: '1,2', act: [prelu, {init: 1}]}",
    ],
)
def test_quoted_arguments_of_a_network_are_numbers_and_truth_values(load, network):
    assert load(f"labels: [a]\nnetwork: {network}").configured.network == {
        "_target_": "SegResNet",
        "init_filters": 8,
        "use_conv_final": False,
        "dropout_prob": 0.1,
        "blocks_down": [1, 2],
        "act": ["prelu", {"init": 1}],
    }


def test_weights_trained_with_misread_settings_run_as_they_were_trained(tmp_path):
    model = make_model(tmp_path, labels=["a:2", "b:1"], network=OWN)
    misread = {"labels": {"a:2": 1, "b:1": 2}, "network": OWN | {"width": 1}, "batch_size": 5000}
    settings = model.configured.model_copy(update=misread)
    write_checkpoint(model.published_path, build_network(settings), settings)
    assert read_checkpoint(model.published_path).trained["labels"] == misread["labels"]
    assert load_network(model.served()).bias is not None


def test_an_empty_argument_that_a_network_needs_is_named(load):
    with pytest.raises(LowmemError, match="init_filters is empty"):
        meta_network(load("labels: [a]\nnetwork:\n  init_filters:").configured)


def test_ordinary_aliases_work(load):
    text = "labels: [a]\nspacing: &s [1, 2, 4]\nroi_size: *s\nnetwork:\n  <<: {init_filters: 8}\n  blocks_down: *s"
    settings = load(text).configured
    assert settings.roi_size == (1, 2, 4)
    assert settings.network == {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 2, 4]}


def doubling(first, template):
    return (
        "{" + ", ".join([f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {template(f'*a{n}')}" for n in range(28))]) + "}"
    )


PAST_THE_LIMITS = {
    "lists of aliases": (doubling("[1]", lambda alias: f"[{alias}, {alias}]"), "10,000 values"),
    "merged aliases": (doubling("{k: 1}", lambda alias: f"{{<<: [{alias}, {alias}]}}"), "10,000 values|32 levels"),
    "a long text's aliases": (f"[&a {'x' * 2000}{', *a' * 600}]", "1,048,576 characters"),
    "a circular list": ("&a [*a]", "alias refers to a value that it is part of"),
    "a circular merge": ("&a {<<: *a}", "alias refers to a value that it is part of"),
    "deep lists": ("[" * 5000 + "]" * 5000, "32 levels"),
    "deep blocks": ("\n " + "- " * 5000, "32 levels"),
    "a long text": ("x" * 2**21, "1,048,576 characters"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAST_THE_LIMITS)
def test_yaml_past_the_limits_is_refused_from_every_source(load, kind):
    text, message = PAST_THE_LIMITS[kind]
    with pytest.raises(LowmemError, match=message):
        load(f"labels: [a]\nnetwork: {text}")
    for key in ("network", "network.act"):
        with pytest.raises(LowmemError, match=message):
            load_model("m", {key: text})


def test_nested_values_of_a_request_or_of_weights_are_refused(tmp_path):
    with pytest.raises(LowmemError, match=r"roi_size.*32 levels"):
        make_model(tmp_path).with_request({"roi_size": functools.reduce(lambda inner, _: [inner], range(5000), 1)})
    shared = functools.reduce(lambda inner, _: [inner, inner], range(28), 1)
    torch.save({"model": {}, "lowmem": {"format": 1, "settings": {"network": {"act": shared}}}}, "w.pt")
    with pytest.raises(LowmemError, match=r"w\.pt.*10,000 values"):
        read_checkpoint(tmp_path / "w.pt")


def test_a_huge_or_empty_tensor_in_stored_settings_is_refused(tmp_path):
    for tensor in (torch.ones(1).expand(10**12), torch.ones(3, device="meta")):
        torch.save({"model": {}, "lowmem": {"format": 1, "settings": {"spacing": tensor}}}, "w.pt")
        with pytest.raises(LowmemError, match=r"w\.pt.*spacing"):
            read_checkpoint(tmp_path / "w.pt")


def test_yaml_at_the_limits_is_read():
    for text in ("[" * 32 + "1" + "]" * 32, json.dumps([1] * 10_000)):
        assert read_yaml(text) == json.loads(text)


@pytest.mark.parametrize(
    ("key", "given", "limit"),
    [
        ("batch_size", 10**9, "1024"),
        ("sw_batch_size", 10**9, "1024"),
        ("roi_size", 10**9, "4096"),
        ("roi_size", 2048, "1,073,741,824"),
        ("crop", 10**9, "4096"),
        ("spacing", 1e300, "1000"),
        ("max_epochs", 10**400, "1000000000"),
        ("network.blocks_down", "[1, 1000000000]", "65,536"),
        ("network.init_filters", "'1000000000'", "65,536"),
    ],
)
def test_a_size_past_its_limit_is_refused_by_name(key, given, limit):
    with pytest.raises(LowmemError, match=rf"{key.rpartition('.')[2]} cannot be .*{limit}"):
        load_model("m", {key: given})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network.init_filters": 65536}, "does not fit the network"),
        ({"network.blocks_down": [65536]}, "limit of 100 tensors"),
        ({"network": {"_target_": "SwinUNETR", "feature_size": 60000, "depths": [1] * 4}}, "does not fit the network"),
        ({"roi_size": 1001}, "multiples of 8"),
    ],
)
def test_what_is_too_large_is_refused_before_it_takes_memory(tmp_path, scan, monkeypatch, settings, message):
    if "tensors" in message:
        monkeypatch.setattr("lowmem.networks.build.MOST_TENSORS", 100)
    torch.save(build_network(make_model(tmp_path, network=TINY_NETWORK).configured).state_dict(), "w.pt")
    model = make_model(tmp_path, **{"network": TINY_NETWORK, "weights": "w.pt", "spacing": 2} | settings)
    with pytest.raises(LowmemError, match=message):
        load_network(model.served())
        lowmem.segment(scan, model, "mask.nii")


def test_the_declared_values_reach_the_mask(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, labels="[a:3, b:1, c:2]"))
    plain, declared = (lowmem.segment(scan, model, f"{each}.nii", declared_values=each) for each in (False, True))
    assert np.array_equal(read_with_itk(declared.path)[0], np.array([0, 3, 1, 2])[read_with_itk(plain.path)[0]])
    assert declared.labels == {"a": 3, "b": 1, "c": 2}
