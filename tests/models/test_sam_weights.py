import http.server
import threading
from dataclasses import replace

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

import lowmem
from lowmem.inference.resident import loaded_sam
from lowmem.models.sam_weights import read_network
from lowmem.networks.sam_names import in_metas_names
from tests.support.helpers import make_model, publish_random_weights
from tests.support.sam import real_weights


def weights_of(source, name="sam_3d"):
    return lowmem.load_model(name, {"sam_weights": source}).served_path()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serve one file of one model as the hub does, and list the headers of the requests."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(str(self.headers))
            self.send_response(200 if self.path == "/lab/tuned/resolve/main/best.pt" else 404)
            for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": 7}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hub")}
        for name, value in (values | {"HF_HUB_DISABLE_TELEMETRY": False, "HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield asked
        server.shutdown()


def test_the_hub_is_asked_once_at_the_first_use_and_is_told_nothing(hub):
    model = lowmem.load_model("sam_2d", {"sam_weights": "lab/tuned/best.pt"})
    assert (model.weights_path(), hub) == (None, [])
    assert model.served_path().read_bytes() == b"weights"
    assert hub
    assert not any("torch" in headers or "agent/" in headers for headers in hub)
    hub.clear()
    assert (model.served_path(), hub) == (model.weights_path(), [])


def test_weights_that_cannot_be_fetched_say_what_would_work(hub):
    with pytest.raises(lowmem.LowmemError, match=r"huggingface.co/lab/absent .*404.* set 'sam_weights' to their file"):
        weights_of("lab/absent")


@pytest.mark.parametrize("source", ["tuned.pt", "weights/tuned.pt", "/no/such", "../a/b.pt", "a/b/c", r"C:\a\b.pt"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, source):
    with pytest.raises(lowmem.LowmemError, match="which is no file or folder"):
        weights_of(source)
    assert hub == []


def test_a_folder_stands_for_its_only_weights_and_a_model_file_counts_from_its_own(tmp_path):
    (folder := tmp_path / "models" / "Gewichte für SAM").mkdir(parents=True)
    with pytest.raises(lowmem.LowmemError, match="holds no"):
        weights_of(folder)
    for name in ("tuned.PT", "._tuned.PT", "notes.txt"):
        (folder / name).touch()
    (tmp_path / "models" / "tuned.yaml").write_text(f"extends: SAM_3D\nsam_weights: {folder.name}", encoding="utf-8")
    assert lowmem.load_model("tuned").served_path() == weights_of(folder) == folder / "tuned.PT"
    (folder / "other.pt").touch()
    with pytest.raises(lowmem.LowmemError, match="several files of weights"):
        weights_of(folder)
    assert lowmem.load_model("tuned", weights=folder / "other.pt").served_path() == folder / "other.pt"


def test_a_request_cannot_choose_the_weights():
    with pytest.raises(lowmem.LowmemError, match="A request cannot set 'sam_weights'"):
        lowmem.load_model("sam_3d").with_request({"sam_weights": "lab/tuned"})


def test_a_model_that_a_user_has_trained_under_the_name_stays_theirs(tmp_path):
    publish_random_weights(own := replace(make_model(tmp_path), name="sam_3d"))
    assert lowmem.load_model("sam_3d", app_dir=tmp_path).served().checkpoint.path == own.published_path


@pytest.mark.slow
def test_a_fine_tuned_checkpoint_in_metas_format_gives_the_same_network(tmp_path):
    expected = read_network(real_weights()).base.state_dict()
    tensors = {f"module.{name}": each for name, each in in_metas_names(load_file(real_weights())).items()}
    torch.save({"model": tensors, "epoch": 3}, tmp_path / "tuned.pt")
    torch.testing.assert_close(read_network(tmp_path / "tuned.pt").base.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_weights_for_single_images_serve_in_2d_alone(tmp_path):
    kept = ("vision_encoder", "prompt_encoder", "mask_decoder", "shared_image", "no_memory_embedding")
    tensors = {name: each.half() for name, each in load_file(real_weights()).items() if name.startswith(kept)}
    save_file(tensors, tmp_path / "image.safetensors")
    assert loaded_sam(lowmem.load_model("sam_2d", weights="image.safetensors")).width == 96
    with pytest.raises(lowmem.LowmemError, match="Use it with sam_2d"):
        loaded_sam(lowmem.load_model("sam_3d", weights="image.safetensors"))
    del tensors["mask_decoder.iou_token.weight"]
    save_file(tensors, tmp_path / "partial.safetensors")
    with pytest.raises(lowmem.LowmemError, match=r"such as sam_mask_decoder\.iou_token"):
        read_network(tmp_path / "partial.safetensors")


def test_other_files_are_refused_by_name(tmp_path):
    (tmp_path / "page.safetensors").write_text("<html>Log in</html>")
    torch.save({"conv.weight": torch.zeros(1)}, tmp_path / "unet.pt")
    torch.save({"model": threading.Event}, tmp_path / "code.pt")
    faults = {"page.safetensors": "cannot be read", "unet.pt": "is no checkpoint of SAM 2", "code.pt": "cannot be read"}
    for name, message in faults.items():
        with pytest.raises(lowmem.LowmemError, match=f"{name} {message}"):
            read_network(tmp_path / name)
