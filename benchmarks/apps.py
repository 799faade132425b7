"""Start our app or the stock one on the same model file, and measure it under a memory cap."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.server import Server, copy_app, serving
from lowmem.memory.peak import PeakMemory, TreeMemory
from lowmem.utils.units import GIB

STOCK_APP = Path(sys.prefix) / "monailabel" / "sample-apps" / "radiology"
MODEL = "segmentation"  # the name that both serve

# Appended to a copy of the stock app's config. Its transforms, inferer and trainer stay as they are.
_STOCK_OVERRIDE = """

def _init(self, *args, _stock_init=Segmentation.init, **kwargs):
    from monai.bundle import ConfigParser

    _stock_init(self, *args, **kwargs)
    self.network = ConfigParser({{"network": {network!r}}}).get_parsed_content("network")
    self.target_spacing = ({spacing!r},) * 3
    self.roi_size = ({window},) * 3


Segmentation.init = _init
"""


@contextmanager
def ours(model_file: Path, studies: Path) -> Iterator[Server]:
    """With an empty cache."""
    with tempfile.TemporaryDirectory(dir=model_file.parent) as folder:
        app = copy_app(Path(folder) / "app")
        model = yaml.safe_load(model_file.read_text())
        if "weights" in model:
            model["weights"] = str(model_file.parent / model["weights"])
        (app / "models" / f"{MODEL}.yaml").write_text(yaml.safe_dump(model, sort_keys=False))
        with serving(app, studies, {"models": MODEL, "cache_dir": Path(folder) / "cache"}) as server:
            yield server


@contextmanager
def stock(
    model_file: Path, studies: Path, additions: Mapping[str, str] | None = None, window: int = 96
) -> Iterator[Server]:
    """`additions` are code to append to the app's files, by their paths within it."""
    with tempfile.TemporaryDirectory(dir=model_file.parent) as folder:
        app = copy_app(Path(folder) / "app", STOCK_APP)
        model = yaml.safe_load(model_file.read_text())
        override = _STOCK_OVERRIDE.format(**model, window=window)
        for name, code in {"lib/configs/segmentation.py": override, **(additions or {})}.items():
            with (app / name).open("a") as file:
                file.write(code)
        if "weights" in model:
            (app / "model").mkdir()
            shutil.copy(model_file.parent / model["weights"], app / "model" / f"{MODEL}.pt")
        conf = {"models": MODEL, "labels": ",".join(model["labels"]), "sam2": "false", "scribbles": "false"}
        with serving(app, studies, conf | {"use_pretrained_model": "false"}) as server:
            yield server


@dataclass(frozen=True)
class Measurement:
    gib: float  # peak of the server's process tree, above its idle size
    seconds: float
    capped: bool
    result: Any

    def __str__(self) -> str:
        if self.capped:
            return f"over {self.gib:.1f} GiB, ended at the cap after {self.seconds:.0f} s"
        return f"{self.gib:.2f} GiB, {self.seconds:.1f} s"


def is_out_of_ram(printed: str) -> bool:
    """A single request for more than the system will grant fails before the cap is reached."""
    return any(words in printed for words in ("can't allocate memory", "MemoryError"))


def measure(server: Server, cap_gib: float, work: Callable[[Server], Any]) -> Measurement:
    """Kills the server if it grows by more than `cap_gib`, before the system has to."""

    def watch(now: int) -> None:
        if now - memory.idle_bytes > cap_gib * GIB:
            server.kill()

    memory, result, start = PeakMemory(TreeMemory(server.process.pid), watch), None, time.monotonic()
    try:
        with memory:
            result = work(server)
    except Exception:
        if memory.gib_above_idle <= cap_gib:
            time.sleep(2)  # the reply comes before the traceback is logged
            if not is_out_of_ram(log := server.log.read_text(errors="replace")):
                print(log[-3000:], file=sys.stderr)
                raise
            return Measurement(memory.gib_above_idle, time.monotonic() - start, True, None)
    return Measurement(memory.gib_above_idle, time.monotonic() - start, memory.gib_above_idle > cap_gib, result)
