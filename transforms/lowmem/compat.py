"""Keep copies of earlier releases' app folders working.

A copy that has a `lib` folder holds the app's code of its day, which imports the internals of `lowmem`. This
module gives those copies what they import, under the names that they know. Nothing else may use these names.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

# Each module that is gone, or has lost names, has the modules that now hold them.
_MOVED = {
    "atomic": ["utils.atomic"],
    "disk": ["utils.disk"],
    "earlier": ["utils.backups"],
    "owners": ["utils.process_ids"],
    "progress": ["utils.progress"],
    "units": ["utils.units"],
    "inference.guidance": ["inference.clicks"],
    "memory.card": ["devices.gpu"],
    "memory.ram": ["devices.ram"],
    "models.settings": ["settings.schema", "settings.layers"],
    "models.values": ["settings.values"],
    "training.cases": ["data.cases"],
    "training.stats": ["reporting.stats"],
    "training.submissions": ["data.submissions"],
    "training.truth": ["data.ground_truth"],
    "volumes.files": ["volumes.names"],
    "volumes.labels": ["utils.label_names", "utils.text"],
}
# Each module, former or present, has its former names with today's. `Class.name` stands for an attribute.
_RENAMED = {
    "earlier": {"EARLIER": "BACKUPS"},
    "owners": {"end_with": "exit_with_ancestor"},
    "cache.store": {"Cache.upkeep": "evictor"},
    "inference.resident": {"network_of": "loaded_network"},
    "inference.roi": {"box_of": "roi_box"},
    "inference.scribbles": {"Scribbled": "ScribbleInput"},
    "memory.card": {"card_names": "gpu_names"},
    "models.checkpoint": {"blank_checkpoint": "meta_checkpoint"},
    "models.settings": {"SHOWN": "INPUT_MODE", "unusual": "changed_input_mode"},
    "training.cases": {"paired": "pair_with_labels"},
    "training.lock": {"in_training": "already_training_error"},
    "training.precheck": {"sample_of": "sample_cases"},
    "training.stats": {"Stats": "start_record"},
    "training.truth": {"read_truth": "read_ground_truth"},
    "volumes.dicom.headers": {"contents_of": "inspect_file"},
    "volumes.labels": {"listing": "list_text"},
    "volumes.volume": {"Volume.as_shown": "slicer_geometry"},
}


def install() -> None:
    """Have `import` find the former names. It imports nothing until one of their modules is asked for."""
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "lowmem" or not (name in _MOVED or name in _RENAMED):
            return None
        spec = PathFinder.find_spec(fullname, path) or ModuleSpec(fullname, None)
        spec.loader = _Loader(name, spec.loader)
        return spec


class _Loader(Loader):
    """This loader runs the module's own file, if it still has one, and then adds the former names."""

    def __init__(self, name: str, own: Loader | None) -> None:
        self._name = name
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)  # debuggers and tracebacks ask a loader for the source

    def exec_module(self, module: ModuleType) -> None:
        if self._own:
            self._own.exec_module(module)
        vars(module)["__getattr__"] = partial(_former_name, self._name)
        for old, new in _RENAMED.get(self._name, {}).items():
            owner, _, attribute = old.rpartition(".")
            if owner:
                setattr(getattr(module, owner), attribute, property(attrgetter(new)))


def _former_name(module: str, name: str) -> Any:
    new = _RENAMED.get(module, {}).get(name, name)
    for home in () if name.startswith("__") else _MOVED.get(module, [module]):
        if new in (names := vars(import_module(f"lowmem.{home}"))):
            return names[new]
    raise AttributeError(f"module 'lowmem.{module}' has no attribute {name!r}")
