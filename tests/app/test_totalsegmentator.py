"""A server that starts without TotalSegmentator's weights offers its structures, and downloads them for a Run."""

import numpy as np
import pytest

from benchmarks.server import copy_app, serving
from benchmarks.totalsegmentator_runs import at_home, totalsegmentator_mask
from tests.app.clients import AS_SLICER, default_options
from tests.support import sites
from tests.support.helpers import affine_for, blobs, read_with_itk, save_nifti
from tests.support.totalsegmentator import releases, write_decisive

MODEL = "totalsegmentator_fast"


@pytest.mark.slow
def test_slicers_first_run_downloads_the_weights_and_gets_its_mask_and_names(tmp_path):
    scan = save_nifti(tmp_path / "studies" / "ct.nii.gz", blobs((34, 30, 26)), affine_for("LPS", (2.4, 2.7, 3.9)))
    write_decisive(published := tmp_path / "published", MODEL)
    with sites.serving({}) as site, at_home(tmp_path):
        conf = {"models": MODEL, "pretrained_path": site.url, "cache_dir": tmp_path / "cache", "device": "cpu"}
        with serving(copy_app(tmp_path / "app"), scan.parent, conf) as server:
            labels = server.client.info()["models"][MODEL]["labels"]
            assert (len(labels), labels["liver"], labels["costal_cartilages"]) == (117, 5, 117)
            assert "needs these zip files" in server.log.read_text()
            options = default_options(server, "models", MODEL)
            assert not {"spacing", "roi_size"} & set(default_options(server, "trainers", MODEL))
            assert options["structures"] == ""
            site.files |= releases(published)
            mask, reply = server.client.infer(MODEL, "ct", AS_SLICER | options)
    assert (len(site.replies), reply["label_names"]) == (1, labels)
    assert [warning for warning in reply["warnings"] if "roi_size" in warning] == []
    assert np.mean(read_with_itk(mask)[0] == totalsegmentator_mask(published, scan, fast=True)) >= 0.999
