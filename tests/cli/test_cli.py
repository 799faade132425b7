import json
import shutil

import numpy as np
import pytest

from lowmem.cli import main
from tests.support.helpers import read_with_itk

MODEL = """
labels: {spleen: 2, liver: 1, kidney_right: 3}
roi_size: 16
spacing: 1.6
network: {_target_: SegResNet, init_filters: 8, blocks_down: [1, 1], blocks_up: [1]}
max_epochs: 1
"""


@pytest.fixture
def lowmem(tmp_path, capsys, caplog):
    (tmp_path / "m.yaml").write_text(MODEL)

    def run(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return printed.err + caplog.text if status else printed.out

    return run


@pytest.fixture
def trained(lowmem, studies):
    assert "2 steps, held-out Dice" in lowmem("train studies --model m.yaml --set steps-per-epoch=2")


@pytest.mark.slow
def test_segment_a_folder_or_a_file_then_evaluate(lowmem, trained, tmp_path, studies):
    assert "2 spleen, 1 liver" in lowmem("segment studies --model m.yaml -o masks")
    assert "1 spleen, 2 liver" in lowmem("segment studies/phantom_001.nii.gz --model m.yaml -o one.nrrd --contiguous")
    declared = read_with_itk(tmp_path / "masks" / "phantom_001.nii.gz")[0]
    np.testing.assert_array_equal(declared, np.array([0, 2, 1, 3])[read_with_itk(tmp_path / "one.nrrd")[0]])

    assert "kidney_right" in lowmem("evaluate studies --model m.yaml")
    shutil.copytree(tmp_path / "masks", studies / "labels" / "final", dirs_exist_ok=True)
    scores = json.loads(lowmem("evaluate studies --model m.yaml --json"))
    assert (scores["mean"], len(scores["by_case"])) == (1, 4)


@pytest.mark.slow
def test_one_bad_scan_does_not_end_a_batch(lowmem, trained, tmp_path, studies):
    (studies / "empty.nii.gz").touch()
    assert "empty.nii.gz" in lowmem("segment studies --model m.yaml -o masks", status=1)
    assert len(list((tmp_path / "masks").iterdir())) == 4


@pytest.mark.slow
def test_nothing_is_overwritten_unasked(lowmem, trained, studies):
    before = {path: path.read_bytes() for path in studies.rglob("*.gz")}
    assert "--overwrite" in lowmem("segment studies --model m.yaml -o studies/labels/final", status=1)
    assert "overwrite the scan" in lowmem("segment studies --model m.yaml -o studies --overwrite", status=1)
    assert "Two scans" in lowmem("segment studies --model m.yaml -o one.nrrd", status=1)
    assert {path: path.read_bytes() for path in studies.rglob("*.gz")} == before


@pytest.mark.slow
@pytest.mark.parametrize(("scans", "labels"), [("images", "labels"), ("imagesTr", "labelsTr")])
def test_other_folder_layouts(lowmem, tmp_path, studies, scans, labels):
    shutil.move(studies / "labels" / "final", tmp_path / "data" / labels)
    shutil.move(studies, tmp_path / "data" / scans)
    assert "held-out Dice" in lowmem("train data --model m.yaml --set steps_per_epoch=1")


def test_cache_prepare_list_and_clear(lowmem, studies):
    assert "8 cached volume(s)" in lowmem("cache prepare studies --model m.yaml --set cache_dir=here")
    assert lowmem("cache list --set cache_dir=here").count("phantom_002.nii.gz") == 2
    assert lowmem("cache list").startswith("0 cached")
    assert "Deleted 8" in lowmem("cache clear --set cache_dir=here")
    assert lowmem("cache list --set cache_dir=here").startswith("0 cached")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --model m.yaml", "Found no labelled scans"),
        ("train studies --model m.yaml --set max_epoch=3", "'max_epochs'"),
        ("train studies --model m.yaml --set device=cuda:99", "GPUs"),
        ("segment studies --model m.yaml -o masks", "no weights yet"),
        ("evaluate studies --model absent.yaml", "no model file"),
    ],
)
def test_mistakes_end_in_a_message(lowmem, studies, line, message):
    assert message in lowmem(line, status=1)
