"""Each setting's value is read as it is meant, or refused by name."""

import numpy as np
import pytest

from lowmem import LowmemError, load_model
from lowmem.settings.layers import as_text
from lowmem.settings.schema import Settings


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
