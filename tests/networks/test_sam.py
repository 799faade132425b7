"""SAM 2 with its real weights, against the predictors of the package `sam2`, and on the GPU."""

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from sam2.build_sam import build_sam2_video_predictor

import lowmem
from benchmarks.common import read_voxels
from benchmarks.sam_accuracy import bounds
from lowmem.networks.sam_names import in_metas_names
from tests.support.gpus import Allocations
from tests.support.helpers import affine_for, dice, needs_simulated_gpu, save_nifti
from tests.support.sam import ellipsoid, real_weights

pytestmark = pytest.mark.slow

SHAPE, CLICK = (72, 60, 12), [26, 32, 5]
ORGAN = ellipsoid(SHAPE, CLICK, (14, 10, 3.6))


@pytest.fixture
def voxels():
    body, other = ellipsoid(SHAPE, (36, 30, 6), (33, 27, 999)), ellipsoid(SHAPE, (54, 24, 6), (6, 7, 999))
    noise = np.random.default_rng(0).normal(0, 6, SHAPE)
    return (np.select([ORGAN, other, body], [120, 220, 10], -1000) + noise).astype(np.int16)


@pytest.fixture
def run(voxels, tmp_path):
    scan = save_nifti(tmp_path / "ct.nii.gz", voxels, affine_for("LPS", (2, 2, 5)))

    def run(name="sam_3d", clicks=None, roi=None, **settings):
        model = lowmem.load_model(name, {"sam_weights": real_weights(), "sam_size": 256, "device": "cpu", **settings})
        run.result = lowmem.segment(scan, model, tmp_path / "mask.nii.gz", clicks=clicks, roi=roi)
        return read_voxels(run.result.path) > 0

    return run


def test_a_click_or_a_box_gives_the_organ(run):
    assert dice(run(clicks={"organ": [CLICK]}), ORGAN) > 0.9
    assert dice(run(roi=bounds(ORGAN)), ORGAN) > 0.9


@pytest.mark.filterwarnings("ignore:cannot import name '_C'")
def test_with_the_stock_window_and_direction_the_mask_is_that_of_the_reference(run, voxels, tmp_path):
    for index in range(SHAPE[2]):
        Image.fromarray(voxels[..., index].astype(np.float32)).convert("RGB").save(tmp_path / f"{index}.jpg")
    size = ["++model.image_size=256"]
    reference = build_sam2_video_predictor("configs/sam2.1/sam2.1_hiera_t.yaml", None, "cpu", "eval", size)
    reference.load_state_dict(in_metas_names(load_file(real_weights())))
    state, expected = reference.init_state(str(tmp_path)), np.zeros(SHAPE, bool)
    reference.add_new_points_or_box(state, 3, 1, [[32, 26]], [1])
    reference.add_new_points_or_box(state, 6, 1, [[32, 26], [24, 54]], [1, 0])
    for index, _, logits in reference.propagate_in_video(state):
        expected[..., index] = logits[0, 0] > 0

    clicks = {"organ": [[26, 32, 3], [26, 32, 6]], "background": [[54, 24, 6]]}
    assert expected.any(axis=(0, 1)).sum() > 4
    assert dice(run(clicks=clicks, sam_window="stock", sam_direction="forward"), expected) >= 0.99


def test_on_a_gpu_the_mask_is_the_same_within_the_plan_and_a_full_one_falls_back(run, gpu, tmp_path):
    roi = [*bounds(ORGAN)[:4], 4, 7]
    expected = run(roi=roi)
    with Allocations(gpu) as allocations:
        assert dice(run(roi=roi, device="cuda", cache_dir=tmp_path / "second"), expected) > 0.995
    memory = run.result.memory
    assert memory["stages"]["network"] == str(gpu.device)
    assert 0.8 * memory["planned"]["gpu_bytes"] < memory["measured"]["gpu_bytes"] <= memory["planned"]["gpu_bytes"]

    with Allocations(gpu, failing=[allocations.count - 100]):
        assert dice(run(roi=roi, device="cuda", cache_dir=tmp_path / "third"), expected) > 0.995
    assert run.result.memory["stages"]["network"] == f"{gpu.device}, then cpu"


@needs_simulated_gpu
def test_it_leaves_a_gpu_that_is_taken(run, gpu):
    from benchmarks.simulated import DRIVER

    DRIVER.taken_by_others = DRIVER.facts.total_memory - 2**29
    assert run("sam_2d", {"organ": [CLICK]}, device="auto").any()
    assert "the network is on the CPU" in run.result.notes[0]
