"""MONAI Label's local datastore, without its ways of losing a label or the names of its segments."""

import filecmp
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from filelock import FileLock
from monailabel.config import settings
from monailabel.datastore.local import DataModel, ImageLabelModel, LocalDatastore

from lib.refusals import refusing
from lowmem.atomic import atomic_write, copy_file, remove_abandoned, write_json
from lowmem.cache.keys import hash_files
from lowmem.disk import require_disk
from lowmem.earlier import keep_copy
from lowmem.training.submissions import CHECKSUM
from lowmem.volumes.files import DETACHED, READABLE

EARLIER = ".earlier"
FINAL = "final"
_SEGMENTATION = ".seg.nrrd"


class Studies(LocalDatastore):
    """Writes atomically, and keeps what an upload replaces. `on_removal` is called when a file has gone."""

    def __init__(self, folder: str, on_removal: Callable[[], None]) -> None:
        self.folder = Path(folder)
        self._changing = threading.RLock()  # between requests and the thread that watches the folder
        self._on_removal = lambda: None
        super().__init__(
            folder,
            extensions=settings.MONAI_LABEL_DATASTORE_FILE_EXT,
            auto_reload=settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD,
            read_only=settings.MONAI_LABEL_DATASTORE_READ_ONLY,
        )
        self._on_removal = on_removal
        if self._auto_reload:  # an atomic write, by us in another process or by anyone, is a move
            self._handler.on_moved = self._on_any_event
        remove_abandoned(self.folder, *self.folder.glob("labels/*"))

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Slicer does this at every Submit of a volume that was opened locally. Its labels keep their names."""
        extension = self._extension(image_filename)
        image_id = image_id or Path(image_filename).name.removesuffix(extension)
        with self._editing():
            old = self._datastore.objects.get(image_id)
            target = self.folder / (image_id + extension)
            self._store(Path(image_filename), target, old.image if old else None, keep=True)
            info = (image_info or {}) | {"ts": int(time.time()), "name": target.name}
            labels = old.labels if old else {}
            self._datastore.objects[image_id] = ImageLabelModel(
                image=DataModel(info=info, ext=extension), labels=labels
            )
        return image_id

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        extension, tag = self._extension(label_filename), getattr(label_tag, "value", label_tag)
        with self._editing():
            if image_id not in self._datastore.objects:
                raise HTTPException(404, f"There is no scan {image_id!r} in {self.folder}. Upload it first.")
            labels = self._datastore.objects[image_id].labels
            target = Path(self._datastore.label_path(tag)) / (image_id + extension)
            self._store(Path(label_filename), target, labels.get(tag), keep=tag == FINAL)
            added = {"ts": int(time.time()), "name": target.name, CHECKSUM: hash_files([target])}
            labels[tag] = DataModel(info=(label_info or {}) | added, ext=extension)
        return image_id

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """A trainer that takes the same lock sees a file and its record change together."""
        with refusing(), self._changing:
            self._init_from_datastore_file()
            with FileLock(self._lock_file):
                yield
                self._update_datastore_file(lock=False)

    def _store(self, upload: Path, target: Path, old: Any, keep: bool) -> None:
        """`old` is the record of what it replaces, which may have another extension."""
        name = target.name.removesuffix(self._extension(target.name))
        replaced = [path for path in {target, target.with_name(name + old.ext) if old else target} if path.is_file()]
        if replaced == [target] and filecmp.cmp(upload, target, shallow=False):
            return
        needed = sum(
            path.stat().st_size for path in (upload, Path(self._datastore_config_path), *replaced) if path.exists()
        )
        require_disk(self.folder, needed, f"storing {target.name}", spare=False)
        for path in replaced if keep else []:
            folder = self.folder / EARLIER / target.parent.relative_to(self.folder) / name
            copy = keep_copy(path, folder, path.name.removeprefix(name))
            write_json(copy.with_name(f"{copy.name}.json"), old.info if old else {})
        copy_file(upload, target)
        for path in set(replaced) - {target}:
            path.unlink()

    def _extension(self, file_name: str) -> str:
        served = [pattern.removeprefix("*") for pattern in self._extensions]
        known = [*served, *(each for each in READABLE if each not in (*served, *DETACHED) and each != _SEGMENTATION)]
        for extension in known:
            if file_name.lower().endswith(extension):
                return extension
        raise HTTPException(400, f"An upload's name must end in one of {', '.join(known)}.")

    def _update_datastore_file(self, lock: bool = True) -> None:
        if lock:
            with self._changing, FileLock(self._lock_file):
                return self._update_datastore_file(lock=False)
        path = Path(self._datastore_config_path)
        with atomic_write(path) as file:
            file.write(json.dumps(self.json(), indent=2, default=str).encode())
        self._config_ts = path.stat().st_mtime

    def _init_from_datastore_file(self, throw_exception: bool = False) -> None:
        with self._changing:
            super()._init_from_datastore_file(throw_exception)

    def _reconcile_datastore(self) -> None:
        with self._changing:
            super()._reconcile_datastore()

    def _remove_non_existing(self) -> int:
        if removed := super()._remove_non_existing():
            self._on_removal()
        return removed

    def _list_files(self, path: str, patterns: Sequence[str]) -> dict[str, str]:
        """Without hidden files, and without Slicer's segmentations, which would be taken for those of `NAME.seg`."""
        listed = super()._list_files(path, patterns)
        return {name: name for name in listed if not name.startswith(".") and not name.endswith(_SEGMENTATION)}

    def _add_non_existing_labels(self, tag: str) -> int:
        added = super()._add_non_existing_labels(tag)
        for path in Path(self._datastore.label_path(tag)).glob(f"*{_SEGMENTATION}"):
            scan = self._datastore.objects.get(path.name.removesuffix(_SEGMENTATION))
            if scan and tag not in scan.labels:
                scan.labels[tag] = DataModel(info={"ts": int(time.time()), "name": path.name}, ext=_SEGMENTATION)
                added += 1
        return added
