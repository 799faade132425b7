import functools
import http.server
import socket
import threading

import numpy as np
import pytest
import torch
from monai.networks.nets import SegResNet

from lowmem import LowmemError, load_model
from lowmem.inference.predict import load_network
from lowmem.models.checkpoint import read_checkpoint
from lowmem.networks.build import build_network
from lowmem.settings.layers import as_text
from lowmem.settings.schema import NAMES, Settings
from tests.support.helpers import CONVOLUTION, TINY_NETWORK, make_model, publish_random_weights

STOCK_FILE = "radiology_segmentation_segresnet_multilabel.pt"


def model_file(folder, text, name="m"):
    path = folder / "models" / f"{name}.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def foreign_weights(path, model, under=None):
    state = build_network(model.configured).state_dict()
    path.parent.mkdir(exist_ok=True)
    torch.save({under: state, "epoch": 3} if under else state, path)


@pytest.fixture
def download_site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("roi_size", "64", (64, 64, 64)),
        ("roi-size", "96x96x48", (96, 96, 48)),
        ("roi_size", "[96, 96, 48]", (96, 96, 48)),
        ("spacing", "0.5 0.5 2", (0.5, 0.5, 2)),
        ("spacing", 2, (2, 2, 2)),
        ("intensity", "-175,250", (-175, 250)),
        ("intensity", "ZScore", "zscore"),
        ("labels", "left kidney, b", {"left kidney": 1, "b": 2}),
        ("labels", "a:5,b:2", {"a": 5, "b": 2}),
        ("labels", "{background: 0, a: 5}", {"a": 5}),
        ("labels", ["background", "a"], {"a": 1}),
        ("all_in_gpu", "True", True),
        ("all_in_gpu", " Auto", "auto"),
        ("checkpointing", "off", False),
        ("gpu_budget", "8GB", 8 * 10**9),
        ("cache_limit", "8\u00a0GiB", 8 * 2**30),
        ("cache_limit", "1.5T", 15 * 10**11),
        ("roi_size", "96 X 96 X 64", (96, 96, 64)),
        ("gpu-budget", "1.5 GiB", 3 * 2**29),
        ("ram_budget", "512mib", 2**29),
        ("ram_budget", 2**30, 2**30),
        ("ram_budget", "auto", None),
        ("precision", "Float16", "fp16"),
        ("learning_rate", "1e-4", 0.0001),
    ],
)
def test_values_mean_what_they_appear_to(key, given, expected):
    assert getattr(load_model("m", {"labels": "a", key: given}).configured, key.replace("-", "_")) == expected


@pytest.mark.parametrize("seed", range(20))
def test_sizes_survive_the_trip_through_an_option_table(seed):
    random = np.random.default_rng(seed)
    sizes = {"spacing": tuple(10.0 ** random.uniform(-5, 2, 3)), "roi_size": tuple(random.integers(1, 999, 3).tolist())}
    parsed = Settings(**{name: as_text(value) for name, value in sizes.items()})
    assert {"spacing": parsed.spacing, "roi_size": parsed.roi_size} == sizes


@pytest.mark.parametrize(
    ("key", "given"),
    [
        ("roi_size", "96,96"),
        ("roi_size", "0"),
        ("roi_size", "9.5"),
        ("spacing", "1,5"),
        ("spacing", "nan"),
        ("overlap", "1"),
        ("intensity", "250,-175"),
        ("labels", "a,A"),
        ("labels", {"a": 1, "b": 1}),
        ("labels", {1: "a"}),
        ("labels", {"a": 0}),
        ("labels", ""),
        ("device", "gpu"),
        ("all_in_gpu", "maybe"),
        ("gpu_budget", "8"),
        ("gpu_budget", "-1GiB"),
        ("gpu_budget", "1,5GiB"),
        ("ram_budget", "8GiB of it"),
        ("ram_budget", True),
        ("precision", "int8"),
        ("max_epochs", "0"),
        ("network", "{a: "),
        ("network", "SegResnet"),
        ("weights", "absent.pt"),
    ],
)
def test_a_bad_value_is_refused_by_name(key, given):
    with pytest.raises(LowmemError, match=key):
        load_model("m", {"labels": "a", key: given})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels: [a]\nroi_sise: 64", r"m\.yaml.*'roi_sise'.*'roi_size'"),
        ("extend: segmentation", "'extends'"),
        ("extends: other", "built-in models are: segmentation"),
        ("labels: [a]\nnetwork: {_target_: SegResNet, init_filter: 8}", "'init_filters'"),
        ("labels: [a]\nspacing: 1\nspacing: 2", "'spacing' is given twice"),
        ("labels: [a", "not readable YAML"),
        ("spacing: 1", "no labels"),
        ("", "must hold settings"),
    ],
)
def test_a_bad_model_file_says_what_would_work(tmp_path, text, message):
    with pytest.raises(LowmemError, match=message):
        load_model(model_file(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "message"), [("segmentaton", "did you mean"), ("vertebra_pipeline", "one of its stages"), ("../m", "name")]
)
def test_a_new_name_is_not_taken_for_a_mistake_or_a_path(name, message):
    with pytest.raises(LowmemError, match=message):
        load_model(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_model_files_from_windows_editors(tmp_path, encoding):
    (tmp_path / "m.yaml").write_bytes("labels:\r\n\thépar:\u00a0'1'\r\nspacing: 2\r\n".encode(encoding))
    assert load_model(tmp_path / "m.yaml").configured.labels == {"hépar": 1}


def test_request_beats_flag_beats_file_beats_base(tmp_path):
    model_file(tmp_path, "extends: segmentation\nmax_epochs: 1\nbatch_size: 1\nseed: 1")
    settings = load_model("m", {"batch_size": 2, "seed": 2}).with_request({"seed": 3}).training_settings()
    assert (len(settings.labels), settings.max_epochs, settings.batch_size, settings.seed) == (25, 1, 2, 3)


def test_a_network_adds_to_the_inherited_one_unless_it_is_another_class():
    same = load_model("m", {"network.init_filters": "8"}).configured.network
    assert (same["_target_"], same["init_filters"], same["dropout_prob"]) == ("SegResNet", 8, 0.2)
    assert load_model("m", {"network": CONVOLUTION}).configured.network == CONVOLUTION


@pytest.mark.parametrize("key", ["network", "network._target_", "weights", "cache-dir", "pretrained_path", "labels"])
def test_a_request_chooses_no_code_weights_or_path(tmp_path, key):
    with pytest.raises(LowmemError, match="request cannot set"):
        make_model(tmp_path).with_request({key: "x"})


def test_no_weights_is_an_error(tmp_path):
    with pytest.raises(LowmemError, match=r"no weights yet.*m\.pt"):
        make_model(tmp_path).served()


@pytest.mark.parametrize("under", [None, "model"])
def test_foreign_weights_need_a_stated_spacing(tmp_path, under):
    model = make_model(tmp_path)
    foreign_weights(model.published_path, model, under)
    for unstated in (model, model.with_request({"spacing": 1.5})):  # Slicer sends defaults back
        with pytest.raises(LowmemError, match="spacing"):
            unstated.served()
    assert make_model(tmp_path, spacing=2).served().settings.spacing == (2, 2, 2)


def test_weights_that_do_not_fit_or_cannot_be_read_are_refused(tmp_path):
    model = make_model(tmp_path, spacing=1)
    foreign_weights(model.published_path, make_model(tmp_path, labels="a"))
    with pytest.raises(LowmemError, match=r"m\.pt does not fit"):
        load_network(model.served())
    model.published_path.write_bytes(model.published_path.read_bytes()[:300])
    with pytest.raises(LowmemError, match=r"m\.pt cannot be read"):
        model.served()


def test_our_weights_bring_their_settings_to_a_new_name(tmp_path):
    trained = make_model(tmp_path, spacing=2.5, intensity="-5,5", labels="x:4,y:2", network=TINY_NETWORK)
    publish_random_weights(trained)
    served = load_model("other", {"weights": trained.published_path}, tmp_path).served()
    for name in ("labels", "spacing", "roi_size", "intensity", "network"):
        assert getattr(served.settings, name) == getattr(trained.configured, name)
    assert served.notes == []


@pytest.mark.parametrize(("name", "changed"), [("spacing", 3), ("labels", "c,b,a"), ("roi_size", 8)])
def test_run_keeps_to_the_trained_settings_and_says_so(tmp_path, name, changed):
    trained = make_model(tmp_path)
    publish_random_weights(trained)
    model = make_model(tmp_path, **{name: changed})
    served = model.served()
    assert getattr(served.settings, name) == getattr(trained.configured, name)
    assert getattr(model.training_settings(), name) == getattr(model.configured, name)
    assert len(served.notes) == 1
    assert name in served.notes[0]


def test_label_values_may_change_without_retraining(tmp_path):
    publish_random_weights(make_model(tmp_path, labels="a,b"))
    served = make_model(tmp_path, labels="a:7,b:3").served()
    assert (served.settings.labels, served.notes) == ({"a": 7, "b": 3}, [])


def format_1(state, **changes):
    settings = {"labels": {"a": 4}, "spacing": [2.0] * 3, "roi_size": [8] * 3, "intensity": [0.0, 9.0]}
    return {"model": state, "lowmem": {"format": 1, "settings": settings | {"network": CONVOLUTION} | changes}}


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    content = format_1({"conv.weight": torch.ones(2, 1, 3, 3, 3), "conv.bias": torch.ones(2)})
    torch.save(content, tmp_path / "w.pt")
    served = load_model("m", {"weights": "w.pt"}).served()
    assert (served.settings.labels, served.settings.intensity) == ({"a": 4}, (0, 9))
    assert load_network(served).conv.bias.tolist() == [1, 1]
    content["lowmem"]["format"] = 3
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(LowmemError, match="upgrade"):
        read_checkpoint(tmp_path / "w.pt")


@pytest.mark.parametrize(
    "network",
    [
        {"_target_": "collections.OrderedDict"},
        {"_target_": "SegResNet", "init_filters": "$4 + 4"},
        {"_target_": "SegResNet", "act": [{"_target_": "builtins.dict"}]},
    ],
)
def test_weights_cannot_bring_code_along(tmp_path, network):
    torch.save(format_1({}, network=network), tmp_path / "w.pt")
    model = load_model("m", {"weights": "w.pt"})
    assert model.training_settings().network == model.configured.network
    with pytest.raises(LowmemError, match="not plain MONAI"):
        model.served()


def test_the_builtin_model_downloads_and_loads_stock_weights(tmp_path, download_site):
    site, url = download_site
    stock = SegResNet(3, 32, 1, 26, dropout_prob=0.2, blocks_down=(1, 2, 2, 4), blocks_up=(1, 1, 1))
    torch.save(stock.state_dict(), site / STOCK_FILE)
    for settings in ({"use_pretrained_model": False}, {"labels": "a,b"}):
        with pytest.raises(LowmemError, match="no weights yet"):
            load_model("segmentation", settings | {"pretrained_path": url}).served()

    served = load_model("segmentation", {"pretrained_path": url, "device": "cpu"}).served()
    assert served.checkpoint.path == tmp_path / "model" / "pretrained_segmentation.pt"
    window = torch.randn(1, 1, 16, 16, 16)
    torch.testing.assert_close(load_network(served).eval()(window), stock.eval()(window), atol=1e-4, rtol=1e-4)
    own = load_network(served).state_dict()
    assert all(tensor.data_ptr() == own[name].data_ptr() for name, tensor in served.checkpoint.state.items())

    assert load_model("segmentation", {"labels": [f"own_{n}" for n in range(25)]}).weights_path() is None
    assert load_model("segmentation", {"use_pretrained_model": False}).weights_path() == served.checkpoint.path


@pytest.mark.parametrize("fault", ["offline", "missing", "login page"])
def test_a_failed_download_says_what_is_missing_and_leaves_nothing(tmp_path, download_site, fault):
    site, url = download_site
    if fault == "login page":
        (site / STOCK_FILE).write_text("<html>Please log in</html>")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}" if fault == "offline" else url
        with pytest.raises(LowmemError, match=rf"{STOCK_FILE}.*pretrained_segmentation\.pt"):
            load_model("segmentation", {"pretrained_path": url}).served()
    assert list(tmp_path.glob("model/*")) == []


def test_the_onednn_hooks_change_neither_logits_nor_gradients(tmp_path):
    ours = build_network(make_model(tmp_path, network=TINY_NETWORK | {"dropout_prob": None}).configured)
    plain = SegResNet(3, 8, 1, 4, blocks_down=(1, 1), blocks_up=(1,))
    plain.load_state_dict(ours.state_dict())
    window = torch.randn(1, 1, 12, 8, 10, generator=torch.Generator().manual_seed(0))
    for network in (ours, plain):
        network(window).square().mean().backward()
    torch.testing.assert_close(ours(window), plain(window), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *([p.grad for p in network.parameters()] for network in (ours, plain)), atol=1e-4, rtol=1e-3
    )


def test_every_setting_is_documented(pytestconfig):
    text = (pytestconfig.rootpath / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"| `{name}` |" not in text] == []
