"""MONAI Label's local datastore, without its ways of losing a label or the names of its segments."""

import filecmp
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from lowmem.training.submissions import CHECKSUM, NAMES, store_names, submitted_names
from lowmem.volumes.files import DETACHED, READABLE

logger = logging.getLogger(__name__)

EARLIER = ".earlier"
FINAL = "final"
_SEGMENTATION = ".seg.nrrd"


def _holds(path: Path, upload: Path) -> bool:
    return path.is_file() and filecmp.cmp(upload, path, shallow=False)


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
        remove_abandoned(self.folder, self.folder / NAMES, *self.label_folder(FINAL).parent.glob("*"))
        if not settings.MONAI_LABEL_DATASTORE_READ_ONLY:
            self._tie_names_to_content()

    def label_folder(self, tag: str) -> Path:
        return Path(self._datastore.label_path(tag))

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Slicer does this at every Submit of a volume that was opened locally. Labels stay with the same scan only."""
        upload, extension = Path(image_filename), self._extension(image_filename)
        image_id = image_id or upload.name.removesuffix(extension)
        with self._editing():
            old = self._datastore.objects.get(image_id)
            target, labels = Path(self._datastore.image_path()) / (image_id + extension), old.labels if old else {}
            if not _holds(target, upload):
                paths = {tag: self.label_folder(tag) / (image_id + label.ext) for tag, label in labels.items()}
                copies = {
                    path: self._keep(path, image_id, labels[tag], f"labels/{tag}")
                    for tag, path in paths.items()
                    if path.is_file()
                }
                self._store(upload, target, old.image if old else None, kept_in=".")
                for path, copy in copies.items():
                    logger.warning("%s is another scan now, so its label is moved to %s", image_id, copy)
                    path.unlink()
                labels = {}
            scan = DataModel(info=(image_info or {}) | {"ts": int(time.time()), "name": target.name}, ext=extension)
            self._datastore.objects[image_id] = ImageLabelModel(image=scan, labels=labels)
        return image_id

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        upload, extension = Path(label_filename), self._extension(label_filename)
        tag, checksum = getattr(label_tag, "value", label_tag), hash_files([upload])
        with self._editing():
            if image_id not in self._datastore.objects:
                raise HTTPException(404, f"There is no scan {image_id!r} in {self.folder}. Upload it first.")
            labels, target = self._datastore.objects[image_id].labels, self.label_folder(tag) / (image_id + extension)
            info = (label_info or {}) | {"ts": int(time.time()), "name": target.name, CHECKSUM: checksum}
            if tag == FINAL:  # first, so that the file is never there without them
                store_names(self.folder, checksum, submitted_names(info))
            self._store(upload, target, labels.get(tag), f"labels/{tag}" if tag == FINAL else None)
            labels[tag] = DataModel(info=info, ext=extension)
        return image_id

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        """On the records as they are now: a scoring process must not undo a Submit."""
        with self._editing():
            if image_id not in self._datastore.objects:
                raise HTTPException(404, f"There is no scan {image_id!r} in {self.folder}.")
            self._datastore.objects[image_id].image.info.update(info)

    def _tie_names_to_content(self) -> None:
        """For labels that were submitted to a server which recorded no checksums."""

        def untied() -> dict[str, Any]:
            labels = {name: each.labels[FINAL] for name, each in self._datastore.filter_by_tag(FINAL).items()}
            return {
                name: each for name, each in labels.items() if CHECKSUM not in each.info and submitted_names(each.info)
            }

        if untied():
            with suppress(HTTPException), self._editing():  # a fault is logged, and the records still serve
                for name, label in untied().items():
                    checksum = hash_files([Path(self.get_label_uri(name, FINAL))])
                    store_names(self.folder, checksum, submitted_names(label.info))
                    label.info[CHECKSUM] = checksum

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """A trainer that takes the same lock sees a file and its record change together."""
        with refusing(), self._changing:
            self._init_from_datastore_file()
            with FileLock(self._lock_file):
                yield
                self._update_datastore_file(lock=False)

    def _store(self, upload: Path, target: Path, old: Any, kept_in: str | None) -> None:
        """`old` is the record of what it replaces, which may have another extension."""
        name = target.name.removesuffix(self._extension(target.name))
        replaced = [path for path in {target, target.with_name(name + old.ext) if old else target} if path.is_file()]
        if replaced == [target] and _holds(target, upload):
            return
        files = (upload, Path(self._datastore_config_path), *replaced)
        needed = sum(path.stat().st_size for path in files if path.exists())
        require_disk(self.folder, needed, f"storing {target.name}", spare=False)
        if kept_in:
            for path in replaced:
                self._keep(path, name, old, kept_in)
        copy_file(upload, target)
        for path in set(replaced) - {target}:
            path.unlink()

    def _keep(self, path: Path, name: str, record: Any, kept_in: str) -> Path:
        copy = keep_copy(path, self.folder / EARLIER / kept_in / name, path.name.removeprefix(name))
        write_json(copy.with_name(f"{copy.name}.json"), record.info if record else {})
        return copy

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
        for path in self.label_folder(tag).glob(f"*{_SEGMENTATION}"):
            scan = self._datastore.objects.get(path.name.removesuffix(_SEGMENTATION))
            if scan and tag not in scan.labels:
                scan.labels[tag] = DataModel(info={"ts": int(time.time()), "name": path.name}, ext=_SEGMENTATION)
                added += 1
        return added
