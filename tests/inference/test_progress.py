"""The time left of a Run is that of all its networks, or is not given."""

from types import SimpleNamespace

import numpy as np
import pytest

import lowmem
from lowmem.inference import parts_progress
from lowmem.models.foreign import Region
from lowmem.models.model import Model
from tests.support.helpers import affine_for, save_nifti
from tests.support.imported import hand_made, load_imported, seeded_part
from tests.support.sam import BrightRegions, ellipsoid


@pytest.mark.parametrize("step", ["part", "stage"])
def test_the_time_left_counts_the_patches_of_the_networks_to_come(tmp_path, scan, monkeypatch, step):
    """Each patch takes a second, and the second network has many more than the first."""
    if step == "part":
        parts = [seeded_part(tmp_path, "a", 1, spacing=2.6)[0], seeded_part(tmp_path, "b", 2)[0]]
    else:
        nnunet = {"resampling": "nnunet", "blending": "nnunet"}
        first = seeded_part(tmp_path, "a,b", 1, spacing=2.6, **nnunet)[0]
        parts = [seeded_part(tmp_path, "a,b", 2, previous_stage=first, cascade_channels=2, **nnunet)[0]]
    patches, seen = [], []
    monkeypatch.setattr(parts_progress, "time", SimpleNamespace(monotonic=lambda: len(patches)))
    on_window = parts_progress.PartsProgress.on_window
    monkeypatch.setattr(parts_progress.PartsProgress, "on_window", lambda *a: patches.append(1) or on_window(*a))
    with lowmem.report_progress(seen.append):
        lowmem.segment(scan, load_imported(monkeypatch, tmp_path, hand_made("a,b", *parts)), "mask.nii")
    steps = [each for each in seen if each.what.startswith("Patches") and each.done and not each.is_over]
    assert steps[-1].total > 4 * steps[0].total
    assert [each.outer.seconds_left for each in steps] == pytest.approx(range(len(steps))[::-1])
    assert [(each.outer.done, each.outer.current) for each in (steps[0], steps[-1])] == [
        (0, f"{step} 1"),
        (1, f"{step} 2"),
    ]
    assert [each.done for each in seen if each.is_over and each.what == f"{step.title()}s of scan.nii.gz"] == [2]


def test_a_coarse_model_promises_no_end(tmp_path, scan, monkeypatch):
    coarse = Region(hand_made("c", seeded_part(tmp_path, "c", 3)[0], name="coarse"), ("c",), margin_mm=5)
    model = load_imported(monkeypatch, tmp_path, hand_made("a", seeded_part(tmp_path, "a", 1)[0], coarse=coarse))
    with lowmem.report_progress((seen := []).append):
        lowmem.segment(scan, model, "mask.nii")
    outer = next(each.outer for each in seen if each.what.startswith("Patches") and each.done)
    assert ("coarse model" in outer.what, outer.total, outer.seconds_left) == (True, None, None)


def test_a_pipeline_names_its_stages_and_promises_no_end(tmp_path, scan, monkeypatch):
    pipeline = lowmem.load_pipeline("vertebra_pipeline", app_dir=tmp_path)
    monkeypatch.setattr(Model, "served_path", lambda _: None)
    monkeypatch.setattr("lowmem.inference.pipeline._next_request", lambda *_: None)
    result = SimpleNamespace(path=scan, labels={"a": 1})
    monkeypatch.setattr("lowmem.inference.pipeline.run_model", lambda *_: result)
    with pytest.raises(lowmem.LowmemError, match="has found nothing"), lowmem.report_progress((seen := []).append):
        lowmem.segment(scan, pipeline, "mask.nii")
    first, second, _ = (stage.name for stage in pipeline.stages)
    assert [(each.done, each.current, each.seconds_left, each.is_over) for each in seen] == [
        (0, first, None, False),
        (1, second, None, False),
        (1, second, None, True),
    ]


def test_sam_has_a_time_left_in_a_box_but_not_from_a_click(tmp_path, monkeypatch):
    (tmp_path / "bright.pt").touch()
    monkeypatch.setattr("lowmem.inference.resident.read_network", lambda _: BrightRegions())
    voxels = np.where(ellipsoid((24, 24, 40), (12, 12, 10), (7.3, 7.3, 4.6)), 140, -60).astype(np.int16)
    ct = save_nifti("ct.nii", voxels, affine_for("RAS", (1, 1, 1)))
    model = lowmem.load_model("sam_3d", {"sam_weights": "bright.pt", "sam_size": 256, "sam_step": 1, "device": "cpu"})

    def reports(**prompt):
        with lowmem.report_progress((seen := []).append):
            lowmem.segment(ct, model, "mask.nii", **prompt)
        return [each for each in seen if each.what == "Slices"]

    clicked = reports(clicks={"organ": [[12, 12, 10]]})
    assert {(each.total, each.seconds_left) for each in clicked} == {(None, None)}
    assert [each.done for each in clicked] == [*range(9), 8]  # the object's other slices, on both sides
    last = reports(roi=[3, 21, 3, 21, 6, 15])[-1]
    assert (last.done, last.total, last.seconds_left) == (8, 8, 0)
