"""Prompts, views and propagation, with a network that finds bright regions. So every mask is known exactly."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

import lowmem
from benchmarks.common import read_voxels, write_reoriented
from benchmarks.sam_accuracy import bounds
from lowmem.cli import main
from lowmem.inference.sam.choice import choose_mask
from lowmem.networks.sam import RECENT_FRAMES
from tests.support.helpers import ORIENTATIONS, affine_for, dice, save_nifti
from tests.support.sam import BrightRegions, ellipsoid

SHAPE, CENTRE, BESIDE, ABOVE = (44, 38, 34), [14, 20, 11], [34, 10, 11], [14, 20, 28]
ORGAN = ellipsoid(SHAPE, CENTRE, (9.3, 7.2, 7.4))
NEIGHBOUR, UPPER = ellipsoid(SHAPE, BESIDE, (4.4, 4.4, 4.4)), ellipsoid(SHAPE, ABOVE, (5.2, 5.2, 3.4))


def save_ct(path, bright, spacing=(1.1, 0.9, 1.3)):
    """The window for soft tissue has its middle halfway between the two tissues."""
    voxels = np.where(bright, 140, -60).astype(np.int16)
    voxels[-2:] = -1000
    return save_nifti(path, voxels, affine_for("RAS", spacing))


@pytest.fixture
def network(monkeypatch, tmp_path):
    (tmp_path / "bright.pt").touch()
    monkeypatch.setattr("lowmem.inference.resident.read_network", lambda _: network)
    return (network := BrightRegions())


@pytest.fixture
def ct(tmp_path):
    return save_ct(tmp_path / "ct.nii.gz", ORGAN | NEIGHBOUR | UPPER)


@pytest.fixture
def run(network, ct, tmp_path):
    def run(*inside, outside=(), roi=None, name="sam_3d", scan=ct, **settings):
        model = lowmem.load_model(name, {"sam_weights": "bright.pt", "sam_size": 256, "device": "cpu", **settings})
        clicks = {"organ": inside, "background": outside}
        run.result = lowmem.segment(scan, model, tmp_path / "mask.nii.gz", clicks=clicks, roi=roi)
        return read_voxels(run.result.path) > 0

    return run


def in_slice(mask, index, axis=2):
    return mask & (np.indices(mask.shape)[axis] == index)


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_a_click_gives_its_object_both_ways_and_no_other(run, plane):
    assert dice(run(CENTRE, sam_plane=plane), ORGAN) > 0.99
    assert (run.result.labels, run.result.notes) == ({"organ": 1}, [])


@pytest.mark.parametrize("codes", np.random.default_rng(0).choice(ORIENTATIONS, 5, replace=False).tolist())
def test_the_order_of_a_files_voxels_changes_nothing(run, ct, tmp_path, codes):
    expected, turned = run(CENTRE, roi=bounds(ORGAN)), write_reoriented(ct, codes, tmp_path / "turned.nii.gz")
    to_turned = np.linalg.inv(nib.load(turned).affine) @ nib.load(ct).affine
    corners = nib.affines.apply_affine(to_turned, np.reshape(bounds(ORGAN), (3, 2)).T - 0.5) + 0.5
    run(nib.affines.apply_affine(to_turned, CENTRE), roi=corners.T.ravel(), scan=turned)
    assert np.array_equal(nib.as_closest_canonical(nib.load(run.result.path)).get_fdata(), expected)


def test_the_work_stops_where_the_object_ends(run, network):
    run(CENTRE, sam_crop=False)
    assert len(network.images) == ORGAN.any(axis=(0, 1)).sum() + 2


def test_forward_leaves_the_slices_before_the_click(run):
    mask = run(CENTRE, sam_direction="forward")
    assert not mask[..., : CENTRE[2]].any()
    assert dice(mask[..., CENTRE[2] :], ORGAN[..., CENTRE[2] :]) > 0.99


def test_a_box_with_a_depth_bounds_the_mask_and_a_flat_one_does_not(run):
    *sides, _, _ = bounds(ORGAN, 1)
    lower = ORGAN & (np.indices(SHAPE)[2] < 13)
    assert dice(run(roi=[*sides, 13, -5]), lower) > 0.99
    assert dice(run(roi=[*sides, 11, 11]), ORGAN) > 0.99
    assert dice(run(roi=[*sides[:2], 20, 20, 2, 20]), ORGAN) > 0.99  # It is drawn in a coronal slice.


def test_a_click_on_the_bound_of_a_box_is_taken_into_it(run):
    mask = run([14, 20, 15], roi=[*bounds(ORGAN, 1)[:4], 3, 15])
    assert dice(mask, ORGAN & (np.indices(SHAPE)[2] <= 15)) > 0.99
    assert mask[14, 20, 15]


def test_in_2d_a_box_in_other_slices_changes_nothing(run):
    assert np.array_equal(run(CENTRE, name="sam_2d", roi=[42, 44, 0, 9, 26, 32]), run(CENTRE, name="sam_2d"))


def test_the_features_keep_to_a_share_of_the_cache(run, tmp_path):
    for margin in (1, 5, 9):
        run(roi=bounds(ORGAN, margin), cache_dir=tmp_path / "cache", cache_limit="400KiB", sam_window=f"{-margin},81")
    sizes = [file.stat().st_size for file in tmp_path.glob("cache/*/scan-*/memo-*/*")]
    assert 50_000 < sum(sizes) <= 100 * 1024 + max(sizes)


def test_in_2d_each_clicked_slice_is_segmented_by_itself(run):
    mask = run(CENTRE, ABOVE, name="sam_2d")
    assert dice(mask, in_slice(ORGAN, 11) | in_slice(UPPER, 28)) > 0.99
    assert dice(run(roi=bounds(ORGAN, 1), name="sam_2d"), in_slice(ORGAN, 11)) > 0.99
    assert dice(run(CENTRE, name="sam_2d", sam_plane="sagittal"), in_slice(ORGAN, 14, axis=0)) > 0.99


@pytest.mark.parametrize("name", ["sam_2d", "sam_3d"])
def test_a_second_click_does_not_run_the_encoder(run, network, name):
    first = run(BESIDE, name=name)
    network.images.clear()
    assert dice(run(BESIDE, [35, 11, 11], name=name), first) > 0.99
    assert network.images == []
    run(BESIDE, name=name, sam_window="-100,200")
    assert network.images


def test_other_weights_do_not_get_the_kept_features(run, network, tmp_path):
    run(CENTRE, name="sam_2d")
    network.images.clear()
    (tmp_path / "bright.pt").write_text("fine-tuned")
    run(CENTRE, name="sam_2d")
    assert network.images


def test_a_click_on_another_slice_adds_to_the_object_both_ways(run):
    assert dice(run(CENTRE, ABOVE), ORGAN | UPPER) > 0.99


def test_a_click_outside_takes_a_branch_off_the_slices_around_it(run, tmp_path):
    stem, branch, bridge = (np.zeros(SHAPE, bool) for _ in range(3))
    stem[6:14, 6:14, 2:30], branch[24:32, 6:14, 8:30], bridge[6:32, 6:14, 8] = True, True, True
    scan = save_ct(tmp_path / "fork.nii.gz", stem | branch | bridge)
    assert run([9, 9, 4], scan=scan)[28, 9, 8:30].all()
    mask = run([9, 9, 4], outside=[[28, 9, 20]], scan=scan)
    assert mask[9, 9, 2:30].all()
    assert np.flatnonzero(mask[28, 9]).tolist() == list(range(8, 13))  # half the way back to the first click


def test_a_click_outside_never_adds_a_slice(run):
    assert np.array_equal(run(CENTRE, outside=[[40, 30, 28]]), run(CENTRE))


def test_a_click_that_is_not_followed_is_named(run):
    run(CENTRE, [40, 30, 11])
    assert run.result.notes == [
        "SAM 2 has not followed the click(s) at [40, 30, 11]. Click again beside them, or paint there."
    ]


def test_a_crop_is_widened_when_the_object_outgrows_it(run, network, tmp_path):
    rows, columns, slices = np.indices((150, 150, 12))
    cone = np.hypot(rows - 70, columns - 80) < 3 + 4 * slices
    assert dice(run([70, 80, 0], scan=save_ct(tmp_path / "cone.nii.gz", cone, (1, 1, 3))), cone) > 0.98
    whole, crop = (float((image > 127).float().mean()) for image in network.images[:2])
    assert crop > 10 * whole


def test_thin_slices_are_interpolated_and_the_memory_of_slices_is_bounded(run, network, tmp_path):
    long = ellipsoid(shape := (30, 28, 200), (14, 14, 100), (10, 9, 90))
    scan, roi = save_ct(tmp_path / "thin.nii.gz", long, (1, 1, 0.6)), [0, 28, 0, 28, 0, shape[2]]
    mask = run([14, 14, 52], scan=scan, roi=roi)
    assert dice(mask, long) > 0.98
    assert mask[14, 14, 15:186].all()
    assert len(network.images) < 45
    assert max(recent for _, recent in network.banks) == RECENT_FRAMES


@pytest.mark.parametrize(
    ("hu", "window"), [(60, "Soft tissue"), (-500, "lung"), (-300, "lung"), (250, "contrast"), (900, "bone")]
)
def test_the_window_of_a_ct_suits_the_clicked_tissue(run, network, tmp_path, hu, window):
    scan = save_nifti(tmp_path / "tissue.nii.gz", np.where(ORGAN, hu, -1000).astype(np.int16))
    for number, setting in enumerate(["auto", window, "-1000,-600"]):
        run(CENTRE, name="sam_2d", scan=scan, sam_window=setting, sam_crop=False, cache_dir=tmp_path / str(number))
    assert [torch.equal(image, network.images[0]) for image in network.images] == [True, True, False]


def test_the_scale_of_an_mr_changes_nothing(run, tmp_path):
    masks = [
        run(CENTRE, scan=save_nifti(tmp_path / "mr.nii.gz", np.where(ORGAN, 3, 1).astype(np.float32) * scale))
        for scale in (1e-3, 5e3)
    ]
    assert np.array_equal(*masks)
    assert dice(masks[0], ORGAN) > 0.99


def test_of_several_masks_the_clicked_tissue_wins_over_the_whole_body():
    image, masks = torch.zeros((64, 64), dtype=torch.uint8), torch.full((4, 16, 16), -5.0)
    image[8:24, 8:24], masks[1], masks[2, 2:6, 2:6], masks[3, 2:6, 2:4] = 200, 5, 5, 5
    qualities, inside, outside = torch.tensor([0.99, 0.9, 0.3, 0.2]), [10.0, 10, 1], [22.0, 22, 0]
    assert choose_mask(None, torch.tensor([inside]), masks, qualities) == 1
    assert choose_mask(image, torch.tensor([inside]), masks, qualities) == 2
    assert choose_mask(image, torch.tensor([inside, outside]), masks, qualities) == 3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "needs a click inside"),
        ({"outside": [CENTRE]}, "needs a click inside"),
        ({"inside": [[14, 20, 34]]}, "lies outside ct.nii.gz"),
        ({"roi": [5, 5, 9, 9, 2, 20]}, "holds no voxel"),
        ({"roi": [5, 20, 9, 20, 34, 34]}, "holds no voxel"),
        ({"roi": [50, 60, 9, 20, 2, 20]}, "holds no voxel"),
        ({"roi": [5, 6, 9, 20, 4, 5]}, "only a line"),
        ({"roi": [5, 5, 9, 20, 4, 20], "sam_plane": "axial"}, "only a line in the axial plane"),
        ({"roi": bounds(ORGAN), "inside": [BESIDE]}, r"\[34, 10, 11\] lies outside the box"),
        ({"roi": bounds(ORGAN), "outside": [ABOVE], "name": "sam_2d"}, "neither the box nor a click"),
        ({"inside": [CENTRE] * 1001}, "at most 1,000 clicks"),
        ({"inside": [CENTRE], "sam_window": "200,100"}, "sam_window cannot be"),
        ({"inside": [CENTRE], "sam_size": 500}, "multiple of 32"),
        ({"inside": [CENTRE], "intensity": "0,100"}, "Set 'sam_window' instead"),
    ],
)
def test_a_wrong_prompt_is_refused_before_any_work(run, network, tmp_path, prompt, message):
    prompt = dict(prompt)
    with pytest.raises(lowmem.LowmemError, match=message):
        run(*prompt.pop("inside", ()), **prompt)
    assert not network.images
    assert not (tmp_path / "mask.nii.gz").exists()


def test_a_run_that_does_not_fit_says_what_would(run):
    with pytest.raises(lowmem.LowmemError, match=r"sam_size 256 needs at least .* set ram_budget="):
        run(CENTRE, ram_budget="100MiB")


def test_the_command_names_a_box_by_its_label_and_measures_it(network, ct, tmp_path, capsys):
    (tmp_path / "bones.yaml").write_text("extends: sam_3d\nsam_weights: bright.pt\nsam_size: 256\nlabels: {rib: 7}")
    command = ["segment", str(ct), "--model", "bones.yaml", "--roi", *map(str, bounds(ORGAN, 1))]
    assert main([*command, "-o", "rib.nii.gz", "--statistics", "rib.json"]) == 0
    mask, (row,) = read_voxels("rib.nii.gz"), json.loads((tmp_path / "rib.json").read_text())["rows"]
    assert dice(mask == 7, ORGAN) > 0.99
    assert (row["structure"], row["voxels"]) == ("rib", (mask == 7).sum())
    capsys.readouterr()
    assert main(["plan", "--model", "bones.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["run"]["fits"]


def test_it_is_refused_where_there_is_no_prompt(studies, tmp_path, capsys):
    for command in ("train", "evaluate"):
        assert main([command, str(studies), "--model", "sam_3d"]) == 1
        assert "only segments what clicks or a box point to" in capsys.readouterr().err
    (tmp_path / "both.yaml").write_text("stages: [segmentation, sam_3d]")
    with pytest.raises(lowmem.LowmemError, match="cannot be a stage"):
        lowmem.load_pipeline("both.yaml")
