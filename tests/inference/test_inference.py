import nibabel as nib
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import lowmem
from lowmem.inference import planning
from lowmem.memory.tensor_counter import LiveBytes
from lowmem.models.networks import load_network
from lowmem.networks.build import build_network
from lowmem.postprocessing import restore, slabs
from lowmem.preprocessing import model_input
from lowmem.sliding_window import blending
from tests.support.helpers import (
    ORIENTATIONS,
    TINY_NETWORK,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    read_with_itk,
    save_nifti,
    whole_volume_mask,
)


def assert_is_the_whole_volume_mask(path, model, output):
    expected = whole_volume_mask(path, publish_random_weights(model), model.configured)
    mask, affine = read_with_itk(lowmem.segment(path, model, output).path)
    assert mask.dtype == np.uint8
    assert len(np.unique(expected)) > 1
    assert np.mean(mask == expected) >= 0.9995
    np.testing.assert_allclose(affine, nib.load(path).affine, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("codes", ORIENTATIONS)
def test_every_orientation_gives_the_whole_volume_mask(tmp_path, codes, monkeypatch):
    monkeypatch.setattr(slabs, "_SLICES", 5)
    path = save_nifti(tmp_path / "scan.nii.gz", blobs((27, 22, 19)), affine_for(codes, (1.1, 0.9, 2.03)))
    output = tmp_path / ("mask.nrrd" if ORIENTATIONS.index(codes) % 3 else "mask.nii.gz")
    assert_is_the_whole_volume_mask(path, make_model(tmp_path, spacing="1.3,1.2,1.4", roi_size="12,10,8"), output)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_awkward_sizes_spacings_and_tilts_give_the_whole_volume_mask(tmp_path, seed, monkeypatch):
    for module, name, small in [
        (planning, "SPILL_BYTES", 20_000),
        (planning, "MASK_SPILL_BYTES", 500),
        (blending, "_WHOLE_BYTES", 10**9 * (seed % 3 == 0)),
        (blending, "_SLAB_BYTES", 1000 * seed),
        (restore, "_VOXELS_AT_ONCE", 300),
        (restore, "_LOGITS_AT_ONCE", 400),
    ]:
        monkeypatch.setattr(module, name, small)
    random = np.random.default_rng(seed)
    affine = affine_for(random.choice(ORIENTATIONS), random.uniform(0.5, 3, 3))
    affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.2, 0.2, 3) * (seed % 2)).as_matrix() @ affine[:3, :3]
    shape = random.permutation([random.choice([1, 2, 3, 9]), *random.integers(12, 30, 2)])
    model = make_model(
        tmp_path,
        labels=[f"l{n}" for n in range(random.integers(3, 20))],
        spacing=random.uniform(0.8, 2.5, 3).tolist(),
        roi_size=random.integers(6, 20, 3).tolist(),
        overlap=random.choice([0, 0.4, 0.6]),
        intensity="zscore",
    )
    assert_is_the_whole_volume_mask(
        save_nifti(tmp_path / "s.nii", blobs(shape, seed), affine), model, tmp_path / "m.nrrd"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "blended"), [(4, 4), (40, 8)])
def test_a_segresnet_gives_the_whole_volume_mask_also_when_blended_before_its_head(tmp_path, scan, classes, blended):
    model = make_model(tmp_path, network=TINY_NETWORK, labels=[f"l{n}" for n in range(1, classes)])
    assert planning.blended_channels(model.configured) == blended
    assert_is_the_whole_volume_mask(scan, model, tmp_path / "mask.nii")


@pytest.mark.slow
def test_live_tensors_do_not_grow_with_the_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "SPILL_BYTES", 50_000)
    monkeypatch.setattr(planning, "MASK_SPILL_BYTES", 5_000)
    monkeypatch.setattr(model_input, "_TILE", (16, 16, 16))
    model = make_model(tmp_path, spacing=1.1, overlap=0.25)
    publish_random_weights(model)
    peaks = []
    for shape in [(31, 31, 44), (57, 70, 97)]:
        path = save_nifti(tmp_path / "scan.nii", blobs(shape))
        with LiveBytes("cpu") as counter:
            lowmem.segment(path, model, tmp_path / "mask.nii")
        peaks.append(counter.counter.peak_bytes)
    assert peaks[1] < 1.1 * peaks[0]


def test_declared_values_replace_class_numbers(tmp_path, scan):
    model = make_model(tmp_path, labels="a:7,b:300,c:1")
    publish_random_weights(model)
    plain = lowmem.segment(scan, model, tmp_path / "plain.nii")
    declared = lowmem.segment(scan, model, tmp_path / "declared.nrrd", declared_values=True)
    assert (plain.labels, declared.labels) == ({"a": 1, "b": 2, "c": 3}, {"a": 7, "b": 300, "c": 1})
    expected = np.array([0, 7, 300, 1])[read_with_itk(plain.path)[0]]
    np.testing.assert_array_equal(read_with_itk(declared.path)[0], expected)


def test_non_finite_logits_give_an_error_and_no_mask(tmp_path, scan):
    state = build_network(make_model(tmp_path).configured).state_dict()
    state["conv.bias"][1] = torch.nan
    torch.save(state, tmp_path / "nan.pt")
    with pytest.raises(lowmem.LowmemError, match="not finite"):
        lowmem.segment(scan, make_model(tmp_path, weights="nan.pt", spacing=1.5), tmp_path / "out" / "mask.nii")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_window_that_the_network_cannot_take_names_the_setting(tmp_path, scan):
    model = make_model(tmp_path, network=TINY_NETWORK, roi_size=15)
    publish_random_weights(model)
    with pytest.raises(lowmem.LowmemError, match="roi_size"):
        lowmem.segment(scan, model, tmp_path / "mask.nii")


def test_the_scan_is_never_the_output(tmp_path, scan):
    with pytest.raises(lowmem.LowmemError, match="overwrite the scan"):
        lowmem.segment(scan, make_model(tmp_path), scan.name)


def test_run_builds_the_network_with_the_seed_of_its_training(tmp_path):
    model = make_model(tmp_path, network={"_target_": "tests.networks.user_network.WithRandomFeatures"}, seed=5)
    trained = publish_random_weights(model)
    assert torch.equal(load_network(model.served()).features, trained.features)
