"""Training the models that take clicks, resize or crop."""

import numpy as np
import pytest
import torch

import lowmem
from benchmarks.counting import counting
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_cases
from lowmem.data.simulated_clicks import corrected
from lowmem.devices.placement import CPU, Placement
from lowmem.models.checkpoint import read_checkpoint, write_checkpoint
from lowmem.networks.build import build_network
from lowmem.training.initial_weights import starting_network
from tests.support import balls
from tests.support.helpers import CONVOLUTION, ORGANS, TINY_NETWORK, dice, make_model, read_with_itk, save_nifti

SMALL = {
    "deepedit": {"roi_size": 16},
    "sw_fastedit": {"roi_size": 16},
    "deepgrow_3d": {"roi_size": 16, "crop": "0,32,32"},
    "deepgrow_2d": {"roi_size": "1,16,16", "crop": "1,32,32", "network.spatial_dims": 2, "batch_size": 2},
    "segmentation_vertebra": {"roi_size": 16, "crop": 24},
    "localization_spine": {"roi_size": 16},
}


def small(folder, name, **settings):
    base = {"labels": ORGANS, "network": TINY_NETWORK, "max_epochs": 1, "steps_per_epoch": 3, "device": "cpu"}
    base |= {"cache_dir": folder / "cache", "use_pretrained_model": False}
    return lowmem.load_model(name, base | SMALL[name] | settings, folder)


def ball_cases(folder, orientations=("LPS", "SAR", "AIL")):
    for number, codes in enumerate(orientations):
        shape, affine = balls.centred(codes)
        save_nifti(folder / "balls" / f"{number}.nii", balls.scanned(shape, affine, number), affine)
        save_nifti(folder / "balls" / "labels" / "final" / f"{number}.nii", balls.truth(shape, affine), affine)
    return lowmem.find_cases(folder / "balls")


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_each_kind_trains_on_a_gpu_in_its_planned_memory_and_then_runs(tmp_path, studies, gpu, name):
    model, cases = small(tmp_path, name, device="cuda", precision="fp32"), lowmem.find_cases(studies)
    with counting(gpu) as counter:
        result = lowmem.train(model, cases)
    assert (result.published, result.memory["notes"], counter.live_bytes) == (True, [], 0)
    assert counter.peak_bytes <= result.memory["planned"]["gpu_bytes"]
    assert 0 <= result.dice <= 1
    assert set(lowmem.evaluate(model, cases[:1]).by_label) == set(ORGANS.split(","))

    clicks = {"liver": [[14, 14, 10]]} if model.configured.click_channels else None
    with counting(gpu) as counter:
        on_gpu = lowmem.segment(cases[0].scan, model, "card.nii", clicks=clicks)
    assert counter.peak_bytes <= on_gpu.memory["planned"]["gpu_bytes"]
    on_cpu = lowmem.segment(cases[0].scan, small(tmp_path, name, cache_dir="other"), "cpu.nii", clicks=clicks)
    assert np.mean(read_with_itk(on_gpu.path)[0] == read_with_itk(on_cpu.path)[0]) > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_patches_labels_and_clicks_lie_on_each_other(tmp_path, name):
    given = {"labels": "liver,spleen,lesion", "intensity": "none", "augment": False, "mirror": "R,S", "workers": 0}
    settings = small(tmp_path, name, **given, batch_size=12).training_settings()
    batch = next(batches(cache_cases(ball_cases(tmp_path), settings)[0], settings))
    for image, classes, clicks in zip(batch.images[:, 0], batch.classes[:, 0].long(), batch.clicks, strict=True):
        if settings.is_cropped:
            assert classes[tuple(clicks.voxels[0])] == 1 or settings.clicks == "centre"
            level = min((100, -100, 200), key=lambda level: abs(image[classes == 1].median() - level))
            assert (image[classes == 1] - level).abs().median() < 45
            assert settings.clicks != "centre" or level == (100, -100, 200)[clicks.classes[0] - 1]
        else:
            assert ((image - torch.tensor([0, 100, -100, 200])[classes]).abs() < 55).float().mean() > 0.97
    assert batch.classes.any()


def test_corrective_clicks_name_the_true_class_where_the_network_is_wrong(tmp_path):
    settings = make_model(tmp_path, labels="liver,spleen,lesion", clicks=True, batch_size=16).training_settings()
    batch, placement = next(batches(cache_cases(ball_cases(tmp_path), settings)[0], settings)), Placement(CPU, CPU)
    network = build_network(settings)
    found = network(batch.part(slice(None), placement, settings)[0]).argmax(1)
    clicked = corrected(batch, network, settings, placement).clicks
    assert 3 < sum(map(bool, clicked)) < 13
    for n, clicks in enumerate(clicked):
        places = tuple(clicks.voxels.T)
        assert batch.classes[n, 0][places].tolist() == clicks.classes.tolist()
        assert (found[n][places].numpy() != clicks.classes).all()


@pytest.mark.slow
def test_a_click_teaches_which_of_two_like_objects_is_meant(tmp_path):
    positions = np.moveaxis(np.indices((40, 24, 5)), 0, -1)[..., :2]
    left, right = (np.linalg.norm(positions - centre, axis=-1) < 4.5 for centre in [(11, 12), (28, 11)])
    for number in range(2):
        save_nifti(tmp_path / "twins" / f"{number}.nii", (200 + number + 300 * (left | right)).astype(np.int16))
        save_nifti(tmp_path / "twins" / "labels" / "final" / f"{number}.nii", (left + 2 * right).astype(np.uint8))
    given = {"labels": "a,b", "roi_size": "1,40,24", "crop": "1,80,80", "steps_per_epoch": 80, "learning_rate": 0.01}
    lowmem.train(model := small(tmp_path, "deepgrow_2d", **given), cases := lowmem.find_cases(tmp_path / "twins"))
    for click, twin in [([11, 12, 2], left), ([28, 11, 2], right)]:
        mask = read_with_itk(lowmem.segment(cases[0].scan, model, "mask.nii", clicks={"it": [click]}).path)[0]
        assert dice(mask[..., 2] == 1, twin[..., 2]) > 0.85
        assert not mask[..., [0, 1, 3, 4]].any()


@pytest.mark.slow
def test_an_object_needs_no_label_to_be_learnt_and_scored(tmp_path):
    model, cases = small(tmp_path, "deepgrow_3d", labels="kidney:9,spleen:2"), ball_cases(tmp_path)
    cached, skipped = cache_cases(cases, model.training_settings())
    assert (cached[0].class_of, cached[0].notes, skipped) == ({2: 2, 1: 3, 3: 4}, (), {})
    for _ in range(2):  # the second has a baseline
        assert lowmem.train(model, cases).dice is not None
    declared = lowmem.evaluate(small(tmp_path, "deepgrow_3d", labels="kidney:1,spleen:3"), cases[:1]).by_label
    scores = lowmem.evaluate(model, cases[:1]).by_label
    assert list(scores) == ["spleen", "other objects"]
    assert scores["other objects"] == pytest.approx((declared["kidney"] + declared["spleen"]) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given"),
    [("localization_spine", {"axes": "ras"}), ("segmentation_spleen", {"roi_size": 16, "intensity": "zscore"})],
)
def test_a_built_in_model_stays_itself_whatever_it_was_trained_with(tmp_path, name, given):
    given = given | {"labels": "liver", "network": TINY_NETWORK, "roi_size": 16, "steps_per_epoch": 1, "max_epochs": 1}
    model = lowmem.load_model(name, given | {"use_pretrained_model": False, "device": "cpu"}, tmp_path)
    lowmem.train(model, ball_cases(tmp_path, ["LPS"]))
    again = lowmem.load_model(name, given, tmp_path).served().settings
    assert (again.largest_cc, again.merged, again.blending) == (
        True,
        model.configured.merged,
        model.configured.blending,
    )


@pytest.mark.slow
def test_weights_without_a_record_run_and_set_the_bar_after_clicks_are_added(tmp_path, caplog):
    plain, cases = make_model(tmp_path, **balls.SETTINGS), ball_cases(tmp_path)
    balls.publish_knowing_weights(plain)
    torch.save(torch.load(plain.published_path)["model"], plain.published_path)
    clicked = make_model(tmp_path, **balls.SETTINGS, clicks="labels", pretrained=False, max_epochs=1, steps_per_epoch=1)
    results = [lowmem.segment(cases[0].scan, model, f"{n}.nii") for n, model in enumerate((plain, clicked))]
    np.testing.assert_array_equal(*(read_with_itk(result.path)[0] for result in results))
    assert "with clicks none" in " ".join(results[1].notes)
    assert not lowmem.train(clicked, cases).published


@torch.no_grad()
def test_click_channels_follow_their_labels_and_new_ones_start_without_effect(tmp_path):
    def start(**settings):
        model = make_model(tmp_path, network=TINY_NETWORK, **settings)
        write_checkpoint(
            model.published_path, network := starting_network(model, own := model.training_settings()), own
        )
        return network.eval()

    images = torch.randn((1, 4, 8, 8, 8))
    model = make_model(tmp_path, network=TINY_NETWORK, labels="a,b")
    write_checkpoint(model.published_path, plain := build_network(model.configured).eval(), model.configured)
    torch.testing.assert_close(start(labels="a,b", clicks="labels")(images), plain(images[:, :1]))

    model.published_path.unlink()
    before, after = start(labels="a,b", clicks="labels"), start(labels="b,new,a", clicks="labels")
    torch.testing.assert_close(after(images[:, [0, 2, 0, 1, 3]])[:, [0, 3, 1]], before(images))


def test_only_weights_that_an_earlier_release_would_misread_are_in_format_2(tmp_path):
    for settings, expected in [({}, 1), ({"clicks": "labels"}, 2), ({"axes": "file"}, 2), ({"resize": True}, 2)]:
        model = make_model(tmp_path, **settings)
        write_checkpoint(model.published_path, build_network(model.configured), model.configured)
        assert torch.load(model.published_path)["lowmem"]["format"] == expected
        assert settings.items() <= read_checkpoint(model.published_path).trained.items()
        served = make_model(tmp_path, axes="slices").served().settings
        assert (served.clicks, served.axes, served.resize) == (
            settings.get("clicks", "none"),
            settings.get("axes", "ras"),
            settings.get("resize", False),
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepedit", "deepedit_seg", "localization_spine", "vertebra_pipeline", "deepgrow_3d"])
def test_format_1_weights_under_a_name_that_is_now_built_in_give_the_mask_that_they_gave(tmp_path, scan, name):
    stored = {"labels": {"a": 1, "b": 2}, "spacing": [2.0] * 3, "roi_size": [16] * 3, "intensity": "radiology"}
    stored |= {"network": CONVOLUTION, "batch_size": 1, "learning_rate": 0.003}
    state = build_network(make_model(tmp_path, **stored).configured).state_dict()
    (tmp_path / "model").mkdir()
    masks = []
    for each in (name, "own"):
        torch.save({"model": state, "lowmem": {"format": 1, "settings": stored}}, tmp_path / "model" / f"{each}.pt")
        model = lowmem.load_model(each, {"labels": "a,b", "device": "cpu"}, tmp_path)
        masks.append(read_with_itk(lowmem.segment(scan, model, f"{each}.nii").path)[0])
    np.testing.assert_array_equal(*masks)
    assert len(np.unique(masks[0])) > 1
