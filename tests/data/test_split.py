"""Cases are held out once, and stay on their side of the split."""

import json

import nibabel as nib
import numpy as np
import pytest

import lowmem
from lowmem.data.split import held_out_names
from tests.support.helpers import (
    quick_model,
    save_nifti,
)


@pytest.mark.parametrize(
    ("count", "share", "held_out"), [(1, 0.2, 0), (2, 0.5, 0), (3, 0, 1), (3, 0.9, 2), (100, 0.2, 20)]
)
def test_how_many_cases_are_held_out(tmp_path, count, share, held_out):
    assert len(held_out_names([f"c{n}" for n in range(count)], share, tmp_path / "split.json")) == held_out


def test_cases_stay_on_their_side_as_labels_are_added(tmp_path):
    names, before = [f"c{n}" for n in range(40)], set()
    for count in range(1, 41):
        now = held_out_names(names[:count], 0.2, tmp_path / "split.json")
        assert before <= now <= before | {names[count - 1]}
        before = now
    assert len(before) == 8


@pytest.mark.slow
def test_a_held_out_scan_without_labels_is_warned_of_and_joined_by_the_next(tmp_path, studies):
    cases, model = lowmem.find_cases(studies), quick_model(tmp_path, max_epochs=1)
    (name,) = held_out_names([case.name for case in cases[:3]], 0.2, model.run_dir / "split.json")
    negative = next(case for case in cases if case.name == name)
    save_nifti(negative.label, np.zeros((28, 28, 20), np.uint8), nib.load(negative.scan).affine)
    assert "no held-out score" in lowmem.train(model, cases[:3]).notes[0]
    assert lowmem.train(model, cases).dice is not None
    assert set(json.loads((model.run_dir / "split.json").read_text())["validation"]) == {name, cases[3].name}


def test_a_split_of_format_1_is_kept_to(tmp_path):
    stored = {"format": 1, "val_split": 0.2, "train": ["a", "c"], "validation": ["b"]}
    (tmp_path / "split.json").write_text(json.dumps(stored))
    assert held_out_names(["a", "b", "c", "d"], 0.2, tmp_path / "split.json") == {"b"}
