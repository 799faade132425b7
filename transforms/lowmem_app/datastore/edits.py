"""A studies folder in MONAI Label's layout, without its ways of losing a label or the names of its segments."""

import filecmp
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.config import settings

from lowmem import LowmemError
from lowmem.cache.keys import file_signature, hash_files
from lowmem.data.submissions import CHECKSUM, NAMES, store_submit, submitted_names
from lowmem.utils.atomic import atomic_write, remove_abandoned, write_json
from lowmem.utils.backups import BACKUPS, keep_copy, move_away
from lowmem.utils.disk import require_disk
from lowmem.volumes.equality import is_same_scan
from lowmem.volumes.files import DETACHED, open_volume, scan_name, split_name
from lowmem_app.datastore.catalog import Catalog
from lowmem_app.datastore.dicom_series import LOOSE
from lowmem_app.datastore.export import write_archive
from lowmem_app.datastore.file_names import SCANS, Entry
from lowmem_app.datastore.pairing import DICOM, FINAL, SEGMENTATION, Scan
from lowmem_app.datastore.queries import CatalogDatastore, tag_text
from lowmem_app.datastore.uploads import is_slice, keep_slice, uploaded_extension
from lowmem_app.datastore.watcher import Watcher
from lowmem_app.utils.http_errors import refusing
from lowmem_app.utils.params import as_strict_json, check_names

logger = logging.getLogger(__name__)

__all__ = ["FINAL", "Studies"]


class Studies(CatalogDatastore):
    """Writes atomically, and keeps what an upload replaces. `on_removal` is called when a file has gone."""

    def __init__(self, folder: str, on_removal: Callable[[], None]) -> None:
        read_only, patterns = settings.MONAI_LABEL_DATASTORE_READ_ONLY, settings.MONAI_LABEL_DATASTORE_FILE_EXT
        are_chosen = patterns != type(settings).model_fields["MONAI_LABEL_DATASTORE_FILE_EXT"].default
        Path(folder).mkdir(parents=True, exist_ok=True)
        super().__init__(Catalog(Path(folder), patterns if are_chosen else [], read_only, on_removal))
        remove_abandoned(self.folder, self.folder / NAMES, *self.catalog.listing.labels.glob("*"))
        if settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD:
            Watcher(self.catalog).start()
        else:
            self.catalog.search_all_series(waits=False)
        if not read_only:
            self._tie_names_to_content()

    def refresh(self) -> None:
        self.catalog.relist()
        self.catalog.search_all_series(waits=False)

    def require(self, image_id: str, advice: str = "") -> Scan:
        """The scan may have been copied in a moment ago, or have been renamed since the client opened it."""
        with refusing():
            self.catalog.require_present()
            if not self.catalog.find(image_id):
                self.catalog.relist()
        return self.catalog.find(image_id) or self.catalog.find_renamed(image_id) or self._found(image_id, advice)

    def signature(self, image_id: str) -> str:
        """Changes with the scan's files."""
        if not (scan := self.catalog.find(image_id)):
            return ""
        folders = self._folders_of(scan)
        return self.catalog.series.signature(folders[0]) if folders else file_signature(scan.path)

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Slicer does this at every Run and Submit of a volume that it opened locally, which keeps its labels."""
        upload = Path(image_filename)
        with refusing():
            self.catalog.require_present()
            if is_slice(upload):
                keep_slice(upload, self.folder)
                return image_id
            extension = uploaded_extension(upload, is_scan=True)
            image_id = image_id or upload.name[: -len(extension)]
            check_names(image=image_id)
            self.catalog.notice([(SCANS, image_id + extension)])
            compared = self._namesake(image_id, extension)
            is_same = compared is not None and _holds_the_same_scan(compared.path, upload)  # slow, so without the lock
            with self.catalog.editing():
                old = self._namesake(image_id, extension)
                if extension == DICOM and not old:  # a second copy would hide the first, or be hidden by it
                    old = next((each for each in self._scans() if _is_dicom_copy(each, upload)), None)
                if old and old is not compared:
                    is_same = _holds_the_same_scan(old.path, upload)
                if old and is_same:
                    self._store_again(old, upload, extension, old.info | (image_info or {}))
                else:
                    self._store_scan(old.id if old else image_id, upload, extension, image_info or {}, old)
        return old.id if old else image_id

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        upload, tag = Path(label_filename), tag_text(label_tag)
        image_id = self.require(image_id, "Upload it first.").id
        with refusing():
            extension, checksum = uploaded_extension(upload, is_scan=False), hash_files([upload])
            with self.catalog.editing():
                scan = self._found(image_id)
                if (scan.id + extension).lower().endswith(SEGMENTATION):  # or it would be another scan's
                    extension = SEGMENTATION
                target, old = self.label_folder(tag) / (scan.id + extension), scan.labels.get(tag)
                info = as_strict_json(label_info or {}) | {"ts": int(time.time()), "name": target.name}
                labels = scan.record["labels"] | {tag: {"ext": extension, "info": info | {CHECKSUM: checksum}}}
                replaced = [path for path in dict.fromkeys([old or target, target]) if path.is_file()]
                changes, entries = (
                    {scan.id: scan.record | {"labels": labels}},
                    [(tag, each.name) for each in (target, *replaced)],
                )
                with self.catalog.saving(changes, entries), self._storing(upload, target, replaced):
                    if tag == FINAL:
                        for path in (path for path in replaced if not _holds(path, upload)):
                            self._keep(path, scan.id, tag, self.get_label_info(scan.id, tag))
                        store_submit(self.folder, checksum, info)  # so that the file is never there without its names
                        self.catalog.trust_label(scan)
        return scan.id

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        """On the records as they are now: a scoring process must not undo a Submit."""
        with refusing(), self.catalog.editing():
            scan = self._found(image_id)
            self._save(scan, image=scan.info | info)

    def update_label_info(self, label_id: str, label_tag: str, info: dict[str, Any]) -> None:
        with refusing(), self.catalog.editing():
            scan, tag = self._found(label_id), tag_text(label_tag)
            if tag not in scan.labels:
                raise HTTPException(404, f"The scan {label_id!r} has no label with the tag {tag!r}.")
            self._save(scan, labels={tag: scan.record["labels"][tag]["info"] | info})

    def remove_image(self, image_id: str) -> None:
        """A scan of several files is moved away, and not deleted. Other files may lie among them."""
        with refusing(), self.catalog.editing():
            scan = self._found(image_id)
            if scan.is_one_file:
                scan.path.unlink(missing_ok=True)
            else:
                self._move_away(scan, self._files_of(scan))
            for tag, path in scan.labels.items():
                self._remove_label(path, scan.id, tag)
            self.catalog.settle([scan.id], _entries_of(scan), self._folders_of(scan))

    def remove_label(self, label_id: str, label_tag: str) -> None:
        with refusing(), self.catalog.editing():
            if uri := self.get_label_uri(label_id, label_tag):
                self._remove_label(Path(uri), self._found(label_id).id, tag_text(label_tag))
                self.catalog.settle([], [(tag_text(label_tag), Path(uri).name)])

    def set_name(self, name: str) -> None:
        self._set_head(name=name)

    def set_description(self, description: str) -> None:
        self._set_head(description=description)

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        labelled = [scan for scan in self._scans() if FINAL in scan.labels]
        if not labelled:
            raise HTTPException(404, "There is no labelled scan to download yet.")
        most = limit_cases if limit_cases and limit_cases > 0 else None
        with refusing():
            return str(write_archive(labelled[:most], self.catalog.records.text()))

    def _found(self, image_id: str, advice: str = "") -> Scan:
        if scan := self.catalog.find(image_id):
            return scan
        raise HTTPException(404, f"There is no scan {image_id!r} in {self.folder}. {advice}".strip())

    def _namesake(self, image_id: str, extension: str) -> Scan | None:
        """On Windows and macOS, a name in another letter case is the same file's."""
        scan = self.catalog.find(image_id)
        if scan is None and self._target(image_id, extension).exists():
            name = scan_name(image_id).casefold()
            return next((each for each in self._scans() if scan_name(each.id).casefold() == name), None)
        return scan

    def _target(self, image_id: str, extension: str) -> Path:
        return self.catalog.listing.scans / (image_id + extension)

    def _store_again(self, scan: Scan, upload: Path, extension: str, info: dict[str, Any]) -> None:
        """The file stays too, unless the upload has another order of voxels, in which its sender will state clicks.

        Slicer reverses the slices of a left-handed volume when it loads one.
        """
        target, is_reordered = self._target(scan.id, extension), _is_reordered(scan.path, upload)
        if not (is_reordered and scan.is_one_file and extension != DICOM and target not in scan.twins):
            if is_reordered:
                logger.warning(
                    "%s has another order of voxels than its upload. Clicks and boxes go by its own.", scan.id
                )
            self._save(scan, image=info)
            return
        record = scan.record | {"image": {"ext": extension, "info": info | {"name": target.name}}}
        entries = [(SCANS, target.name), (SCANS, scan.path.name)]
        with self.catalog.saving({scan.id: record}, entries), self._storing(upload, target, [scan.path]):
            self._keep(scan.path, scan.id, SCANS, scan.info)

    def _store_scan(self, image_id: str, upload: Path, extension: str, info: dict[str, Any], old: Scan | None) -> None:
        target = self._target(image_id, extension)
        if target.name.lower().endswith(SEGMENTATION):
            raise LowmemError(f"{target.name} is the name of a segmentation. Give the scan another name.")
        if old:
            _require_readable(upload, old)
        old_labels = self.catalog.listing.files(scan_name(image_id)) if old else {}
        labels = [(tag, path) for tag, paths in old_labels.items() if tag != SCANS for path in paths]
        parts = self._files_of(old) if old and not old.is_one_file else []
        replaced = [path for path in {target, old.path if old else target} if path.is_file() and path not in parts]
        info = info | {"ts": int(time.time()), "name": target.name}
        record = {"image": {"ext": "" if extension == DICOM else extension, "info": info}, "labels": {}}
        entries = [
            (SCANS, target.name),
            *((tag, path.name) for tag, path in labels),
            *(_entries_of(old) if old else []),
        ]
        folders = {*self._folders_of(old), *[LOOSE] * (extension == DICOM)}
        with self.catalog.saving({image_id: record}, entries, folders), self._storing(upload, target, replaced):
            for path in replaced:
                self._keep(path, image_id, SCANS, old.info if old else {})
            for tag, path in (each for each in labels if each[1].is_file()):
                self._keep(path, image_id, tag, self.get_label_info(image_id, tag))
            if old and parts:
                self._move_away(old, parts)
            for tag, path in labels:
                logger.warning(
                    "%s is another scan now, so its label is moved to %s", image_id, self._earlier(image_id, tag)
                )
                self._remove_label(path, image_id, tag)

    def _remove_label(self, path: Path, image_id: str, tag: str) -> None:
        """A folder is moved away, and not deleted."""
        if path.is_dir():
            move_away([path], path.parent, self._earlier(image_id, tag))
        else:
            path.unlink(missing_ok=True)

    def _earlier(self, image_id: str, tag: str) -> Path:
        return self.folder / BACKUPS / (f"labels/{tag}" if tag else "") / image_id

    @contextmanager
    def _storing(self, upload: Path, target: Path, replaced: list[Path]) -> Iterator[None]:
        """The block runs once the upload is on the disk, and before it takes the place of the `replaced`."""
        needed = sum(path.stat().st_size for path in (upload, *replaced))
        require_disk(self.folder, needed, f"storing {target.name}", spare=False)
        with upload.open("rb") as source, atomic_write(target) as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
            yield
        for path in replaced:
            if path.exists() and not path.samefile(target):  # which it is on macOS, in either Unicode form
                path.unlink()

    def _save(self, scan: Scan, image: dict[str, Any] | None = None, labels: dict[str, Any] | None = None) -> None:
        """Give its records these `info`."""
        parts = {tag: scan.record["labels"][tag] | {"info": info} for tag, info in (labels or {}).items()}
        record = {
            "image": scan.record["image"] | {"info": scan.info if image is None else image},
            "labels": scan.record["labels"] | parts,
        }
        with self.catalog.saving({scan.id: record}):
            pass

    def _set_head(self, **head: str) -> None:
        with refusing(), self.catalog.editing():
            self.catalog.records.head |= as_strict_json(head)
            self.catalog.records.write()

    def _keep(self, path: Path, image_id: str, tag: str, info: dict[str, Any]) -> None:
        folder = self._earlier(image_id, tag)
        copy = keep_copy(path, folder, split_name(path)[1] or path.suffix)
        write_json(copy.with_name(f"{copy.name}.json"), info)
        if split_name(path)[1] in DETACHED:
            with suppress(LowmemError):
                for data in open_volume(path).source.files:
                    keep_copy(data, folder / "data" / data.name, data.suffix)

    def _files_of(self, scan: Scan) -> list[Path]:
        """Those in the studies folder. Of a scan that cannot be read, it is not known which they are."""
        try:
            files = open_volume(scan.path).files
        except LowmemError as error:
            raise LowmemError(f"The files of {scan.id} have to be moved away by hand. {error}") from error
        return [path for path in files if path.is_relative_to(self.catalog.root) and ".." not in path.parts]

    def _move_away(self, scan: Scan, files: list[Path]) -> None:
        folder = move_away(files, self.catalog.root, self._earlier(scan.id, SCANS))
        logger.warning("The files of %s are moved to %s", scan.id, folder)

    def _folders_of(self, scan: Scan | None) -> list[str]:
        """The one in which it was found, if it is a series."""
        folder = self.catalog.series.folder_of(scan_name(scan.id), scan.path) if scan else None
        return [] if folder is None else [folder]

    def _tie_names_to_content(self) -> None:
        """For labels that were submitted to a server which recorded no checksums."""

        def untied() -> list[tuple[Scan, dict[str, Any]]]:
            infos = ((scan, scan.record["labels"][FINAL]["info"]) for scan in self._scans() if FINAL in scan.labels)
            return [(scan, info) for scan, info in infos if CHECKSUM not in info and submitted_names(info)]

        if untied():
            with (
                suppress(HTTPException),
                refusing(),
                self.catalog.editing(),
            ):  # a fault is logged, and the records serve
                changes = {}
                for scan, info in untied():
                    store_submit(self.folder, checksum := hash_files([scan.labels[FINAL]]), info)
                    label = scan.record["labels"][FINAL] | {"info": info | {CHECKSUM: checksum}}
                    changes[scan.id] = scan.record | {"labels": scan.record["labels"] | {FINAL: label}}
                with self.catalog.saving(changes):
                    pass


def _entries_of(scan: Scan) -> list[Entry]:
    return [(tag, path.name) for tag, path in {SCANS: scan.path, **scan.labels}.items()]


def _holds(path: Path, upload: Path) -> bool:
    return path.is_file() and filecmp.cmp(upload, path, shallow=False)


def _is_dicom_copy(scan: Scan, upload: Path) -> bool:
    return scan.path.name.lower().endswith(DICOM) and _holds(scan.path, upload)


def _holds_the_same_scan(path: Path, upload: Path) -> bool:
    with suppress(LowmemError):
        return _holds(path, upload) or is_same_scan(open_volume(upload), open_volume(path))
    return False


def _is_reordered(path: Path, upload: Path) -> bool:
    with suppress(LowmemError):  # two equal files may be damaged
        return open_volume(path).as_shown.ras_axes != open_volume(upload).as_shown.ras_axes
    return False


def _require_readable(upload: Path, old: Scan) -> None:
    """A damaged upload must not take the place of a scan, and with it of its labels."""
    try:
        volume = open_volume(upload)
        for _ in volume.read_slabs([1] * volume.geometry.shape[2]):
            pass
    except LowmemError as error:
        raise LowmemError(f"{old.id} is not replaced. {str(error).replace(str(upload), 'The upload')}") from error
