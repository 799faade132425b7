"""The tutorial's commands and buttons lead to what the page promises."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from lowmem_app import server
from sample_data.phantom import write_phantom
from tests.docs.pages import read
from tests.docs.tutorial import Reader
from tests.support.helpers import dice, read_with_itk


def true_label(scan, organs):
    """Make the label of a phantom that the tutorial leaves unlabelled. The number in its name is its seed."""
    image, label = nib.load(scan), scan.parents[2] / "truth.nii.gz"
    seed = int(scan.name.removeprefix("phantom_").removesuffix(".nii.gz"))
    write_phantom(label.with_name("twin.nii.gz"), label, seed, image.shape, image.header.get_zooms(), organs)
    return read_with_itk(label)[0]


@pytest.mark.slow
def test_a_reader_gets_from_an_installation_to_a_trained_model(tmp_path):
    folder = tmp_path / "My projects"
    reader, page = Reader(folder).follow(), " ".join(read("tutorial.md").split())
    assert len(reader.printed) + 1 == page.partition("## 2. ")[2].count("```sh")  # one of them starts the server
    assert reader.clicked == ["Train", "Next Sample", "Run", "Submit Label"]

    assert {line.split()[0] for line in reader.printed["lowmem doctor"].splitlines()} == {"ok"}
    terminal = reader.server.log.read_text()
    assert all(text in terminal and text in page for text in ("Run is not possible yet", "The server is ready"))
    assert f"Weights:      {folder.resolve() / 'model'}" in terminal
    assert "has no login" not in terminal
    assert "Run is not possible yet" in reader.served_log
    assert reader.statuses == {"own": [200, 200, 200], "other": [403, 403, 403]}
    assert terminal.count("A page of http://127.0.0.1:1 may not use this server") == 1
    assert reader.left_running == []
    assert {path.name for path in Path(server.__file__).parent.iterdir() if path.suffix != ".py"} <= {"__pycache__"}
    assert reader.info["name"] in page
    stats, scans = reader.info["train_stats"]["phantom"], reader.info["datastore"]
    assert (stats["train_cases"], stats["val_cases"], scans["completed"], scans["total"]) == (4, 1, 6, 8)
    assert stats["best_metric"] > 0.8
    assert reader.reply["warnings"] == []

    practice, labels = folder / "practice", reader.reply["label_names"].values()
    submitted, written = practice / f"scans/labels/final/{reader.sample}.nii.gz", practice / "masks/phantom_007.nii.gz"
    for path in (submitted, written):
        mask, truth = read_with_itk(path)[0], true_label(practice / "scans" / path.name, len(labels))
        assert np.mean([dice(mask == value, truth == value) for value in labels]) > 0.8
    assert (practice / "masks" / "phantom_007.preview.png").is_file()
    assert len(list(folder.glob("model/phantom/runs/*/report.html"))) == 1
