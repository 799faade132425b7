"""OHIF's requests, against a server whose studies are a small DICOMweb archive on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pydicom
import pytest
import requests

from benchmarks.server import copy_app, serving
from tests import balls
from tests.dicoms import write_series
from tests.helpers import make_model, save_nifti

GRID = balls.centred()
AS_OHIF = {"result_extension": ".nrrd", "result_dtype": "uint8", "result_compress": False, "restore_label_idx": False}
SPARSE = "liver:5,spleen:1,lesion:9"


@pytest.fixture
def archive(tmp_path):
    """Its URL, and the header of a slice of its one series."""
    files = write_series(tmp_path / "series", balls.scanned(*GRID), GRID[1])
    header = pydicom.dcmread(files[0], stop_before_pixels=True)

    class Archive(BaseHTTPRequestHandler):
        def do_GET(self):
            if "/studies/" in self.path:
                kind = 'multipart/related; type="application/dicom"; boundary=cut'
                parts = (
                    b"--cut\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % file.read_bytes() for file in files
                )
                body = b"".join([*parts, b"--cut--"])
            else:
                kind = "application/dicom+json"
                body = json.dumps([] if "SEG" in self.path else [header.to_json_dict()]).encode()
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Archive) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/dicom-web", header
        server.shutdown()


@pytest.mark.parametrize("as_nifti", [True, False])
def test_next_sample_and_run(tmp_path, monkeypatch, archive, as_nifti):
    app, (url, header) = copy_app(tmp_path / "app"), archive
    balls.publish_knowing_weights(make_model(app, **balls.SETTINGS))
    (app / "bin").mkdir()
    (app / "bin" / "itkimage2segimage").touch()  # or MONAI Label would download it, for Submit
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_CACHE_PATH", str(tmp_path / "downloads"))
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_CONVERT_TO_NIFTI", str(as_nifti))
    with serving(app, url, {"models": "m", "labels": SPARSE, "cache_dir": tmp_path / "cache"}) as server:
        info = server.client.info()
        assert info["labels"] == list(balls.BALLS)
        assert info["models"]["m"]["labels"] == {"liver": 1, "spleen": 2, "lesion": 3}
        sample = requests.post(f"{server.url}/activelearning/random", json={}).json()
        assert sample["id"] == header.SeriesInstanceUID
        if as_nifti:  # MONAI Label keeps no record otherwise
            assert sample["StudyInstanceUID"] == header.StudyInstanceUID

        options = info["models"]["m"]["config"] | AS_OHIF | {"label_prompt": [1, 2, 3]}
        reply = requests.post(
            f"{server.url}/infer/m?image={sample['id']}&output=image", files={"params": (None, json.dumps(options))}
        )
    # OHIF ignores the geometry, and lays the voxels on the slices in their order.
    head, _, voxels = reply.content.partition(b"\n\n")
    assert {b"type: uint8", b"encoding: gzip", b"sizes: 44 40 36"} <= set(head.splitlines())
    assert np.mean(np.frombuffer(gzip.decompress(voxels), np.uint8) == balls.truth(*GRID).ravel("F")) > 0.99


def test_train_queues_every_trainer_with_its_own_edited_options(tmp_path):
    app, studies = copy_app(tmp_path / "app"), tmp_path / "studies"
    save_nifti(studies / "one.nii", balls.scanned(*GRID), GRID[1])
    save_nifti(studies / "labels" / "final" / "one.nii", balls.truth(*GRID), GRID[1])
    for name in "ab":
        (app / "models" / f"{name}.yaml").write_text(json.dumps(balls.SETTINGS | {"max_epochs": 1}))
    with serving(app, studies, {"models": "a,b", "cache_dir": tmp_path / "cache"}) as server:
        assert requests.post(f"{server.url}/train/", json={"a": {"max_epochs": 0}}).status_code == 400
        assert set(requests.post(f"{server.url}/train/", json={"b": {"max_epochs": "2"}}).json()) == {"a", "b"}
        assert server.wait_for_training(300)["status"] == "DONE", server.log.read_text()[-3000:]
        stats = server.client.info()["train_stats"]
    assert [(name, each["stage"], each["epoch"]) for name, each in stats.items()] == [
        ("b", "done", 2),
        ("a", "done", 1),
    ]
