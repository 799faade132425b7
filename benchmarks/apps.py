"""Start our app or the stock one on the same model file, and ask it to Run or Train."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from benchmarks.common import scratch_folder
from benchmarks.server import Server, copy_app, serving

STOCK_APP = Path(sys.prefix) / "monailabel" / "sample-apps" / "radiology"
MODEL = "segmentation"  # both apps serve the model under this name

# This is appended to a copy of the stock app's config. Its transforms, inferer and trainer stay as they are.
_STOCK_OVERRIDE = """

def _init(self, *args, _stock_init=Segmentation.init, **kwargs):
    from monai.bundle import ConfigParser

    _stock_init(self, *args, **kwargs)
    self.network = ConfigParser({{"network": {network!r}}}).get_parsed_content("network")
    self.target_spacing = ({spacing!r},) * 3
    self.roi_size = ({patch_side},) * 3


Segmentation.init = _init
"""


@contextmanager
def ours(model_file: Path, studies: Path, settings: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Serve the model from a copy of our app, with an empty cache."""
    with scratch_folder(model_file.parent) as folder:
        app = copy_app(folder / "app")
        model = yaml.safe_load(model_file.read_text())
        if "weights" in model:
            model["weights"] = str(model_file.parent / model["weights"])
        (app / "models" / f"{MODEL}.yaml").write_text(yaml.safe_dump(model, sort_keys=False))
        with serving(app, studies, {"models": MODEL, "cache_dir": folder / "cache", **(settings or {})}) as server:
            yield server


@contextmanager
def stock(
    model_file: Path, studies: Path, additions: Mapping[str, str] | None = None, patch_side: int = 96
) -> Iterator[Server]:
    """Serve the model from a copy of the stock app. `additions` maps paths in that app to code to append there."""
    with scratch_folder(model_file.parent) as folder:
        app = copy_app(folder / "app", STOCK_APP)
        model = yaml.safe_load(model_file.read_text())
        override = _STOCK_OVERRIDE.format(**model, patch_side=model.get("roi_size", patch_side))
        for name, code in {"lib/configs/segmentation.py": override, **(additions or {})}.items():
            with (app / name).open("a") as file:
                file.write(code)
        if "weights" in model:
            (app / "model").mkdir()
            shutil.copy(model_file.parent / model["weights"], app / "model" / f"{MODEL}.pt")
        conf = {"models": MODEL, "labels": ",".join(model["labels"]), "sam2": "false", "scribbles": "false"}
        with serving(app, studies, conf | {"use_pretrained_model": "false"}) as server:
            yield server


def run(server: Server, scan: str = "scan0", extension: str = ".nrrd", **options: Any) -> Path:
    """Ask for a Run as Slicer does, and return the path of the mask."""
    request = {"result_extension": extension, "result_dtype": "uint8"} | options
    return Path(server.client.infer(MODEL, scan, request)[0])


def train(server: Server, options: dict[str, Any], poll_seconds: float = 1) -> None:
    """Start a Train and wait until it is done."""
    server.client.train_start(MODEL, options)
    if (status := server.wait_for_training(24 * 3600, poll_seconds)["status"]) != "DONE":
        raise RuntimeError(f"Training ended as {status}.")
