"""Chains of models, against their stages run one by one."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import lowmem
from lowmem.cli import main
from tests.support import balls
from tests.support.helpers import affine_for, dice, read_with_itk, save_nifti

POINTWISE = balls.SETTINGS["network"]
SETTINGS = {"labels": "liver,spleen", "network": POINTWISE, "intensity": "-100,200", "device": "cpu"}


def publish(model, slopes, biases):
    """Logits that are linear in the scan's voxel, from 0 at -100 to 1 at 200."""
    flat = model.configured.network.get("spatial_dims") == 2
    weight = torch.zeros((len(slopes), model.configured.inputs, *(1,) * (2 if flat else 3)))
    weight[:, 0].view(-1)[:] = torch.tensor(slopes)
    model.weights_dir.mkdir(exist_ok=True)
    torch.save({"conv.weight": weight, "conv.bias": torch.tensor(biases)}, model.published_path)


def patient(tmp_path, codes):
    shape, affine = balls.centred(codes, (1.0, 1.1, 1.2), (70, 60, 52))
    return save_nifti(tmp_path / "ct.nii", balls.scanned(shape, affine), affine), balls.truth(shape, affine)


def mask_of(scan, model, **options):
    return read_with_itk(lowmem.segment(scan, model, "mask.nii", **options).path)[0]


@pytest.fixture
def vertebrae(tmp_path):
    """Stage 1 finds what is bright, stage 2 calls that the liver and what is dark the spleen, stage 3 is as stage 1."""
    given = SETTINGS | {"roi_size": 32}
    pipeline = lowmem.load_pipeline("vertebra_pipeline", given, tmp_path)
    publish(pipeline.stages[0], [0.0, 1.0, 0.0], [0.5, 0.0, -9.0])
    publish(pipeline.stages[1], [0.0, 1.0, -1.0], [0.0, -0.5, 1 / 6])
    publish(pipeline.stages[2], [0.0, 1.0], [0.5, 0.0])
    return pipeline


@pytest.mark.slow
@pytest.mark.parametrize("codes", ["LPS", "IRA"])
def test_each_label_found_inside_the_first_mask_is_segmented_from_its_centre(tmp_path, vertebrae, codes):
    scan, truth = patient(tmp_path, codes)
    mask, rough = mask_of(scan, vertebrae), mask_of(scan, vertebrae.stages[1])
    assert np.count_nonzero(rough == 2) > 1000  # but most of it lies outside the box around the first mask
    centre = np.argwhere(rough == 1).mean(axis=0).astype(int).tolist()
    np.testing.assert_array_equal(mask, mask_of(scan, vertebrae.stages[2], clicks={"liver": [centre]}))
    assert dice(mask == 1, np.isin(truth, [1, 3])) > 0.8
    assert lowmem.segment(scan, vertebrae, "mask.nii").labels == {"liver": 1, "spleen": 2}


@pytest.mark.parametrize(("codes", "thickness", "slices"), [("LPS", 2.5, 100), ("RAI", 5.0, 60)])
def test_a_vertebra_lies_on_its_slices_where_they_are_thick(tmp_path, vertebrae, codes, thickness, slices):
    voxels, first = np.zeros((32, 32, slices), np.int16), slices - int(32 / thickness)
    voxels[8:22, 8:22, first : first + 5] = 110
    scan = save_nifti(tmp_path / "ct.nii", voxels, affine_for(codes, (1, 1, thickness)))
    model = lowmem.load_model("segmentation_vertebra", SETTINGS | {"roi_size": 32, "crop": 32}, tmp_path)
    found = np.argwhere(mask_of(scan, model, clicks={"liver": [[16, 16, first + 2]]}))
    assert found.mean(axis=0).tolist() == pytest.approx([14.5, 14.5, first + 2], abs=0.01)


def test_a_stage_that_finds_nothing_or_lacks_weights_gives_no_mask(tmp_path, vertebrae):
    scan = save_nifti(tmp_path / "empty.nii", np.zeros((20, 20, 20), np.int16))
    with pytest.raises(lowmem.LowmemError, match=r"localization_spine has found nothing in empty\.nii"):
        mask_of(scan, vertebrae)
    vertebrae.stages[2].published_path.unlink()
    with pytest.raises(lowmem.LowmemError, match="'segmentation_vertebra' has no weights"):
        mask_of(scan, vertebrae)
    assert not (tmp_path / "mask.nii").exists()


@pytest.mark.parametrize("codes", ["LPS", "PIR"])
def test_slices_are_refined_wherever_the_first_stage_found_the_object(tmp_path, codes):
    one_logit = POINTWISE | {"out_channels": 1}
    (tmp_path / "models").mkdir()
    for name, more in {"deepgrow_3d": {}, "deepgrow_2d": {"spatial_dims": 2}}.items():
        content = f"extends: {name}\nnetwork: {one_logit | more}\n" + "roi_size: 64\n" * (not more)
        (tmp_path / "models" / f"{name}.yaml").write_text(content + "spacing: 1\n")
    pipeline = lowmem.load_pipeline("deepgrow_pipeline", {"intensity": "-100,200", "device": "cpu"}, tmp_path)
    publish(pipeline.stages[0], [1.0], [-5 / 6])  # the lesion alone
    publish(pipeline.stages[1], [1.0], [-0.5])  # with the liver around it
    scan, truth = patient(tmp_path, codes)
    click = {"organ": [np.argwhere(truth == 3).mean(axis=0).astype(int).tolist()]}
    mask, first = mask_of(scan, pipeline, clicks=click), mask_of(scan, pipeline.stages[0], clicks=click)
    slices = first.sum(axis=(0, 1)) >= 10
    np.testing.assert_array_equal(mask.any(axis=(0, 1)), slices)
    assert dice(mask == 1, np.isin(truth, [1, 3]) & slices) > 0.9
    assert ndimage.label(mask)[1] == 1


def test_a_background_click_reaches_the_slices_nearby_only_in_a_pipeline(tmp_path):
    given = SETTINGS | {"spacing": 1}
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "rough.yaml").write_text("roi_size: 16\nclicks: labels")
    (tmp_path / "models" / "fine.yaml").write_text(
        "clicks: object\naxes: slices\ncrop: [1, 64, 64]\nroi_size: [1, 64, 64]"
    )
    (file := tmp_path / "both.yaml").write_text("stages: [rough, fine]")
    rough, fine = (pipeline := lowmem.load_pipeline(file, given, tmp_path)).stages
    publish(rough, [0, 1, 0], [0.5, 0, -9])
    weight = torch.tensor([[0.0, 0, 0], [0, 0, -1]]).view(2, 3, 1, 1, 1)  # all but what is near a background click
    torch.save({"conv.weight": weight, "conv.bias": torch.tensor([0, 0.5])}, fine.published_path)
    scan = save_nifti(tmp_path / "ct.nii", np.full((64, 64, 9), 200, np.int16), np.eye(4))
    clicks = {"liver": [[30, 30, at] for at in range(9)], "background": [[20, 40, 4]]}
    assert mask_of(scan, fine, clicks=clicks)[20, 40].tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert mask_of(scan, pipeline, clicks=clicks)[20, 40].tolist() == [1, 1, 0, 0, 0, 0, 0, 1, 1]


def test_a_pipelines_largest_component_is_joined_by_faces(tmp_path):
    for name in ("rough", "fine"):
        publish(lowmem.load_model(name, SETTINGS | {"spacing": 1, "roi_size": 16}, tmp_path), [0, 1, 0], [0.5, 0, -9])
    (file := tmp_path / "both.yaml").write_text("stages: [rough, fine]\nlargest_cc: true")
    is_bright = np.random.default_rng(0).random((20, 22, 40)) < 0.33
    scan = save_nifti(tmp_path / "ct.nii", 200 * is_bright.astype(np.int16), np.eye(4))
    mask = mask_of(scan, lowmem.load_pipeline(file, SETTINGS | {"spacing": 1, "roi_size": 16}, tmp_path))
    parts, _ = ndimage.label(is_bright)
    np.testing.assert_array_equal(mask, parts == 1 + np.bincount(parts.ravel())[1:].argmax())


@pytest.mark.slow
def test_a_users_own_pipeline_runs_from_the_command_line_and_cannot_be_trained(tmp_path, capsys):
    (tmp_path / "models").mkdir()
    (tmp_path / "both.yaml").write_text("stages: [rough, fine]")
    for name, spacing in [("rough", 4), ("fine", 1)]:
        content = f"labels: [liver, spleen]\nnetwork: {POINTWISE}\nspacing: {spacing}\nroi_size: 16\n"
        (tmp_path / "models" / f"{name}.yaml").write_text(content + "intensity: [-100, 200]\ndevice: cpu")
    pipeline = lowmem.load_pipeline("both.yaml")
    publish(pipeline.stages[0], [0.0, 1.0, 0.0], [5 / 6, 0.0, -9.0])
    publish(pipeline.stages[1], [0.0, 1.0, -1.0], [0.0, -0.5, 1 / 6])
    scan, truth = patient(tmp_path, "LPS")
    assert main(["segment", str(scan), "--model", "both.yaml", "-o", "cli.nii"]) == 0
    mask, whole = read_with_itk("cli.nii")[0], mask_of(scan, pipeline.stages[1])
    np.testing.assert_array_equal(mask[mask > 0], whole[mask > 0])
    assert (dice(mask == 1, whole == 1) > 0.95, np.mean(mask[truth == 2] == 2) < 0.2) == (True, True)

    assert main(["train", ".", "--model", "both.yaml"]) == 1
    assert "is a pipeline, which can only segment" in capsys.readouterr().err
    for use in (lowmem.train, lowmem.evaluate):
        with pytest.raises(lowmem.LowmemError, match="is a pipeline, which can only segment"):
            use(pipeline, [])
