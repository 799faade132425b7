"""`speed=fast` takes fewer forward passes, and loses nothing small on the way."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference

import lowmem
from benchmarks.fast_mode import counted_passes, counted_patches, planned_passes
from benchmarks.totalsegmentator_runs import at_home
from benchmarks.totalsegmentator_weights import write_probes
from lowmem.cache.store import Cache
from lowmem.inference.body import body_box
from lowmem.models.checkpoint import write_checkpoint
from lowmem.models.foreign import Region
from lowmem.networks.build import build_network
from lowmem.networks.head import Head
from lowmem.sliding_window.predictors import AveragingPredictor, is_sure_of_background
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import slices, whole
from tests.support.helpers import (
    TINY_NETWORK,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    read_with_itk,
    save_nifti,
    shared_data,
    whole_volume_mask,
)
from tests.support.imported import HandMade, hand_made, load_imported, seeded_part

POINTWISE = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 1, "conv_only": True}
MM, LESION_HU = 4, 600
# These lie in a lung, on the skin, in a finger that is far from the trunk, and at the tip of a thin ear.
LESIONS = [(44, 60, 9), (60, 81, 3), (93, 60, 16), (27, 60, 5)]


def chest():
    """Return a CT in RAS order of 48×48×8 cm, and which of its voxels are the patient's."""
    right, front, _ = np.indices((120, 120, 20))
    voxels = np.random.default_rng(0).integers(-1024, -960, right.shape).astype(np.int16)
    voxels[8:112, 20:22], voxels[8:112, 22:28], voxels[8:112, 28:30] = 200, -900, 200  # The table has a core of foam.
    patient = np.hypot((right - 60) / 27, (front - 60) / 20) <= 1
    patient[92:96, 58:62, 12:] = patient[27:34, 60, 4:7] = True
    voxels[patient] = 30
    voxels[np.hypot(right - 46, front - 60) <= 9] = -880
    for place in LESIONS:
        voxels[place], patient[place] = LESION_HU, True
    return voxels, patient


def in_file(voxels, codes):
    return voxels[::-1, ::-1] if codes == "LPS" else voxels.transpose(2, 0, 1) if codes == "SRA" else voxels


def saved(voxels, codes="RAS", mm=MM):
    return save_nifti("ct.nii", in_file(voxels, codes), affine_for(codes, (mm,) * 3))


def box_of(path, folder):
    with Cache(folder / "cache") as cache:
        return body_box(cache.scan_of(open_volume(path)))


def levels(*borders_hu):
    """Return the weights of a pointwise network whose class is the number of borders that a voxel lies above."""
    weight = torch.arange(len(borders_hu) + 1.0).view(-1, 1, 1, 1, 1)
    return {"conv.weight": weight, "conv.bias": -torch.tensor([0.0, *borders_hu]).cumsum(0)}


def mask_and_patches(scan, model, speed, **arguments):
    with counted_patches() as patches:
        path = lowmem.segment(scan, model.with_request({"speed": speed}), "mask.nii", **arguments).path
    return read_with_itk(path)[0], patches


def lesion_model(folder, **settings):
    torch.save(levels(400), folder / "lesion.pt")
    given = {"labels": "lesion", "network": POINTWISE, "intensity": "none", "spacing": MM, "roi_size": 24}
    return make_model(folder, weights="lesion.pt", precision="fp32", **given | settings)


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SRA"])
def test_the_box_holds_all_of_the_patient_and_not_the_table(tmp_path, codes):
    voxels, patient = chest()
    box = box_of(saved(voxels, codes), tmp_path)
    assert patient[slices(box)].sum() == patient.sum()
    assert box[1].start > 30
    assert len(box[0]) < 80


def test_a_scan_that_may_end_within_a_lung_or_has_no_body_is_kept_whole(tmp_path):
    voxels, _ = chest()
    assert box_of(saved(voxels, mm=2), tmp_path) == whole(voxels.shape)
    assert box_of(saved(np.minimum(voxels, -880)), tmp_path) == whole(voxels.shape)


@pytest.mark.parametrize("top", range(28, 37, 2))
def test_a_thin_part_above_the_trunk_is_kept_wherever_the_slabs_end(tmp_path, top):
    voxels = np.full((110, 110, 100), -1000, np.int16)
    voxels[30:80, 30:80, :top], voxels[50:52, 50:52, top : top + 25] = 0, 0
    box = box_of(save_nifti(tmp_path / "scan.nii", voxels, np.diag([3, 3, 1, 1])), tmp_path)
    assert top + 25 <= box[2].stop < 100


@pytest.mark.parametrize("padding", [-3024, -1000])
def test_a_lung_that_the_round_field_of_view_cuts_open_is_kept(tmp_path, padding):
    right, front = np.mgrid[-165:165:3, -165:165:3]
    voxels = np.where(((right - 50) / 170) ** 2 + (front / 115) ** 2 < 1, 0, -1000)
    voxels[is_lung := ((right - 125) / 70) ** 2 + (front / 85) ** 2 < 1] = -850
    voxels[is_outside := right**2 + front**2 > 165**2] = padding
    scan = save_nifti(tmp_path / "scan.nii", np.int16(np.stack([voxels] * 4, 2)), np.diag([3, 3, 3, 1]))
    box, lung = box_of(scan, tmp_path), is_lung & ~is_outside
    assert lung[slices(box[:2])].sum() == lung.sum() and box[0].start > 5


def test_the_box_of_a_real_ct_holds_its_segments_and_leaves_out_air(tmp_path):
    folder = shared_data("slicer")
    box = box_of(folder / "CTChest4.nrrd", tmp_path)
    segments = read_with_itk(folder / "Segmentation.seg.nrrd")[0]  # Its file is in RAS order.
    assert np.count_nonzero(segments[slices(box)]) == np.count_nonzero(segments) > 0
    assert len(box[1]) < 0.85 * 128


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codes", "settings"),
    [
        ("LPS", {}),
        ("SRA", {"axes": "file", "restoring": "nearest"}),
        ("RAS", {"resampling": "nnunet", "blending": "nnunet", "zoom": MM, "overlap": 0.5}),
        ("RAS", {"resampling": "nnunet", "blending": "nnunet", "axes": "sar", "roi_size": [1, 48, 48], "overlap": 0.5}),
        ("LPS", {"blending": "none"}),
    ],
)
def test_a_lesion_of_one_voxel_is_found_with_a_third_of_the_patches(tmp_path, codes, settings):
    voxels, _ = chest()
    scan, model = saved(voxels, codes), lesion_model(tmp_path, **settings)
    mask, (patches,) = mask_and_patches(scan, model, "fast")
    np.testing.assert_array_equal(mask, in_file(voxels == LESION_HU, codes))
    assert 3 * patches <= planned_passes(model, scan)


@pytest.mark.slow
def test_a_box_is_cut_to_the_body_and_evaluate_counts_what_lies_outside(tmp_path):
    voxels, _ = chest()
    scan, model = saved(voxels), lesion_model(tmp_path)
    mask, _ = mask_and_patches(scan, model, "fast", roi=[0, 50, 0, 70, 0, 20])
    assert np.argwhere(mask).tolist() == [[27, 60, 5], [44, 60, 9]]
    mask, patches = mask_and_patches(scan, model, "fast", roi=[0, 120, 0, 15, 0, 20])
    assert (mask.any(), patches) == (False, [])
    label = (voxels == LESION_HU).astype(np.uint8)
    label[0, 0, :2] = 1
    cases = [{"image": scan, "label": save_nifti("label.nii", label, affine_for("RAS", (MM,) * 3))}]
    assert lowmem.evaluate(model.with_request({"speed": "fast"}), cases).mean == pytest.approx(2 * 4 / (4 + 6))


@pytest.mark.parametrize("settings", [{"modality": "MR"}, {"clicks": "labels"}])
def test_mr_and_models_with_clicks_see_the_whole_scan(tmp_path, settings):
    voxels, _ = chest()
    model = make_model(tmp_path, speed="fast", spacing=12, intensity="none", **settings)
    publish_random_weights(model)
    assert planned_passes(model, saved(voxels)) == planned_passes(model, saved(np.full_like(voxels, 30)))


def test_patches_are_blended_with_broad_weights(tmp_path):
    voxels = blobs((44, 30, 30))  # At this size, MONAI's windows are evenly spread too.
    model = make_model(tmp_path, network=TINY_NETWORK, spacing=1, intensity="none", precision="fp32")
    network, image = publish_random_weights(model), torch.tensor(voxels).float()[None, None]
    mask, _ = mask_and_patches(save_nifti("scan.nii", voxels), model, "fast")
    side = torch.signal.windows.cosine(16).sqrt()
    with torch.no_grad():
        broad, narrow = (
            sliding_window_inference(image, 16, 1, network, 0.125, **weights)[0].argmax(0).numpy()
            for weights in ({"roi_weight_map": torch.einsum("i,j,k", side, side, side)}, {"mode": "gaussian"})
        )
    assert np.mean(mask == broad) > 0.9995 > 0.99 > np.mean(mask == narrow)


def test_mirroring_takes_the_plain_patch_and_the_one_flipped_along_all_axes(tmp_path, scan):
    model = make_model(tmp_path, mirror_axes="0,1,2", mirroring=True, roi_size=64, spacing=2, precision="fp32")
    network = build_network(model.configured, 1).eval()
    write_checkpoint(model.published_path, network, model.configured)
    mask, _ = mask_and_patches(scan, model, "fast")
    expected = whole_volume_mask(
        scan, lambda x: network(x) + network(x.flip(2, 3, 4)).flip(2, 3, 4), model.run_settings()
    )
    assert np.mean(mask == expected) > 0.999
    assert np.mean(mask == mask_and_patches(scan, model, "normal")[0]) < 0.99


@pytest.mark.parametrize(("faint_hu", "mirrored"), [(0, 1), (398, 2)])
def test_only_patches_that_may_hold_a_label_are_mirrored(tmp_path, faint_hu, mirrored):
    voxels = np.zeros((24, 24, 80), np.int16)
    voxels[5, 6, 3], voxels[9, 9, 76] = LESION_HU, faint_hu
    scan = save_nifti(tmp_path / "lesions.nii", voxels, np.diag([MM, MM, MM, 1]))
    model = lesion_model(tmp_path, mirror_axes="0,1,2", mirroring=True)
    for speed, expected in {"fast": 4 + mirrored, "normal": 5 * 8}.items():
        with counted_passes() as batches:
            mask, _ = mask_and_patches(scan, model, speed)
        assert np.array_equal(mask, voxels == LESION_HU)
        assert sum(batches) == expected


def test_a_member_that_is_not_mirrored_keeps_its_share_of_an_ensemble(tmp_path):
    class Constant:
        head = None

        def __init__(self, *values):
            self.values = list(values)

        def __call__(self, windows):
            return torch.full_like(windows, self.values.pop(0))

    members = [Constant(-8), Constant(1, -5), Constant(-4)]
    predictor = AveragingPredictor(members, [(), (0, 1, 2)], tmp_path, lambda outputs: outputs.amax() < 0)
    assert predictor(torch.zeros(1, 1, 2, 2, 2)).unique().item() == pytest.approx((-8 - 2 - 4) / 3)
    assert not any(member.values for member in members)


@pytest.mark.parametrize(("logit", "is_sure"), [(-3.1, True), (-2.9, False), (5, False), (float("nan"), False)])
def test_one_voxel_makes_a_patch_unsure(logit, is_sure):
    labels = torch.full((2, 3, 4, 5, 6), -9.0)
    labels[1, 2, 3, 0, 1] = logit
    assert is_sure_of_background(labels, None, has_background_logit=False) == is_sure
    head = Head(torch.cat([torch.zeros(1, 3), torch.eye(3)]), torch.full((4, 1), 7.0))
    assert is_sure_of_background(labels, head, has_background_logit=True) == is_sure


@dataclass
class Scouted(HandMade):
    scouting: Region | None = None

    def scout(self):
        return self.scouting


def level_part(folder, labels, seed, *borders_hu):
    settings = {"network": POINTWISE, "intensity": "none", "spacing": MM, "roi_size": 24}
    part, _ = seeded_part(folder, labels, seed, **settings)
    torch.save(levels(*borders_hu), part.files[0])
    return part


@pytest.mark.slow
def test_each_part_gets_its_own_box_and_keeps_what_the_coarse_model_misses(tmp_path, monkeypatch, caplog):
    voxels, patient = chest()
    voxels[patient], voxels[:, :30] = 30, -1000
    voxels[52:57, 44:52, :14] = 1000  # The coarse model finds this spine,
    voxels[66, 47, 19] = voxels[56, 55, 17] = 800  # but not these chips of it, on the other side and in front,
    voxels[40, 66, 2], voxels[80, 66, 2] = 3000, 2000  # and only one of two small stones.
    parts = [level_part(tmp_path, *each) for each in [("body", 1, -500), ("spine", 2, 700), ("stone", 3, 1500)]]
    names = "body,spine,other,stone"
    coarse = hand_made(names, level_part(tmp_path, names, 4, -500, 900, 1200, 2500), name="coarse")
    foreign = Scouted(**vars(hand_made("body,spine,stone", *parts)), scouting=Region(coarse, ("spine", "stone"), 20))
    model = load_imported(monkeypatch, tmp_path, foreign, precision="fp32")
    mask, (_, of_the_body, spine, stone) = mask_and_patches(saved(voxels), model, "fast", declared_values=True)
    np.testing.assert_array_equal(mask, np.digitize(voxels, [-500, 700, 1500]))
    assert 2 * spine < stone == of_the_body
    assert "cut off" not in caplog.text
    voxels[54, 52:76, 3] = 800  # This spur, which the coarse model misses, runs out of the box.
    notes = lowmem.segment(saved(voxels), model.with_request({"speed": "fast"}), tmp_path / "mask.nii").notes
    assert any(note.startswith("speed=fast may have cut off spine in") for note in notes)


@pytest.mark.slow
def test_totalsegmentator_is_scouted_only_by_weights_that_are_there(tmp_path):
    def served(**settings):
        return lowmem.load_model("totalsegmentator", {"use_pretrained_model": False} | settings).served()

    write_probes(tmp_path, "totalsegmentator", {}, 16)
    with at_home(tmp_path):
        alone = served(speed="fast")
        assert alone.scout is None
        assert any("lowmem models totalsegmentator_fastest --download" in note for note in alone.notes)
        write_probes(tmp_path, "totalsegmentator_fastest", {}, 16)
        scout = served(speed="fast").scout.settings
        assert (scout.zoom, scout.speed) == ((6, 6, 6), "normal")
        assert scout.mask_labels.keys() & {"sacrum", "aorta", "rib_left_12", "humerus_left"} == {"sacrum", "aorta"}
        assert served().scout is served(speed="fast", structures="liver,aorta").scout is None
        assert {each.settings.backend for each in served(structures="liver", backend="torch").networks()} == {"torch"}
