"""Store and delete the scans and labels of a studies folder, without ever losing a label or its segments' names."""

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
from lowmem.volumes.files import open_volume
from lowmem.volumes.names import DETACHED, scan_name, split_name
from lowmem_app.datastore.catalog import Catalog
from lowmem_app.datastore.dicom_series import LOOSE
from lowmem_app.datastore.export import write_dataset_zip
from lowmem_app.datastore.file_index import SCANS, FolderEntry
from lowmem_app.datastore.pairing import DICOM, FINAL, SEGMENTATION, Scan
from lowmem_app.datastore.queries import ReadOnlyStudies, tag_name
from lowmem_app.datastore.uploads import is_slice, keep_slice, uploaded_extension
from lowmem_app.datastore.watcher import Watcher
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import as_strict_json, require_plain_names

logger = logging.getLogger(__name__)

Info = dict[str, Any]  # what clients and scorings have stored about one file


class Studies(ReadOnlyStudies):
    """This datastore writes atomically and backs up what it replaces. It calls `on_removal` when a file has gone."""

    def __init__(self, folder: str, on_removal: Callable[[], None]) -> None:
        read_only, patterns = settings.MONAI_LABEL_DATASTORE_READ_ONLY, settings.MONAI_LABEL_DATASTORE_FILE_EXT
        are_chosen = patterns != type(settings).model_fields["MONAI_LABEL_DATASTORE_FILE_EXT"].default
        Path(folder).mkdir(parents=True, exist_ok=True)
        super().__init__(Catalog(Path(folder), patterns if are_chosen else [], read_only, on_removal))
        remove_abandoned(self.folder, self.folder / NAMES, *self.catalog.file_index.labels.glob("*"))
        if settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD:
            Watcher(self.catalog).start()
        else:
            self.catalog.search_all_series(defer=False)
        if not read_only:
            self._add_missing_checksums()

    def refresh(self) -> None:
        self.catalog.sync_all_entries()
        self.catalog.search_all_series(defer=False)

    def require(self, image_id: str, advice: str = "") -> Scan:
        """Return a scan or raise 404. It may have been copied in just now, or renamed since the client opened it."""
        with as_http_errors():
            self.catalog.require_present()
            if not self.catalog.find(image_id):
                self.catalog.sync_all_entries()
        return self.catalog.find(image_id) or self.catalog.find_renamed(image_id) or self._find_or_404(image_id, advice)

    def signature(self, image_id: str) -> str:
        """Return a text that changes whenever the scan's files do."""
        if not (scan := self.catalog.find(image_id)):
            return ""
        folders = self._folders_of(scan)
        return self.catalog.series.signature(folders[0]) if folders else file_signature(scan.path)

    def add_image(self, image_id: str, image_filename: str, image_info: Info) -> str:
        """Store an upload. An unchanged scan keeps its labels, since Slicer sends it again at each Run and Submit."""
        upload = Path(image_filename)
        with as_http_errors():
            self.catalog.require_present()
            if is_slice(upload):
                keep_slice(upload, self.folder)
                return image_id
            extension = uploaded_extension(upload, is_scan=True)
            image_id = image_id or upload.name[: -len(extension)]
            require_plain_names(image=image_id)
            self.catalog.sync_entries([(SCANS, image_id + extension)])
            compared = self._namesake(image_id, extension)
            is_same = compared is not None and _is_same_scan(compared.path, upload)  # slow, so done unlocked
            with self.catalog.editing():
                old = self._namesake(image_id, extension)
                if extension == DICOM and not old:  # a second copy would hide the first, or be hidden by it
                    dicoms = (each for each in self._scans() if each.path.name.lower().endswith(DICOM))
                    old = next((each for each in dicoms if _has_same_bytes(each.path, upload)), None)
                if old and old is not compared:
                    is_same = _is_same_scan(old.path, upload)
                if old and is_same:
                    self._store_same_scan(old, upload, extension, old.info | (image_info or {}))
                else:
                    self._store_new_scan(old.id if old else image_id, upload, extension, image_info or {}, old)
        return old.id if old else image_id

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: Info) -> str:
        """Store a label, as Submit does. A submitted label that it replaces is backed up with its segments' names."""
        upload, tag = Path(label_filename), tag_name(label_tag)
        image_id = self.require(image_id, "Upload it first.").id
        with as_http_errors():
            extension, checksum = uploaded_extension(upload, is_scan=False), hash_files([upload])
            with self.catalog.editing():
                scan = self._find_or_404(image_id)
                if (scan.id + extension).lower().endswith(SEGMENTATION):  # or it would pass for another scan's label
                    extension = SEGMENTATION
                target, old = self.label_folder(tag) / (scan.id + extension), scan.labels.get(tag)
                info = as_strict_json(label_info or {}) | {"ts": int(time.time()), "name": target.name}
                labels = scan.record["labels"] | {tag: {"ext": extension, "info": info | {CHECKSUM: checksum}}}
                replaced = [path for path in dict.fromkeys([old or target, target]) if path.is_file()]
                changes = {scan.id: scan.record | {"labels": labels}}
                entries = [(tag, each.name) for each in (target, *replaced)]
                with self.catalog.saving(changes, entries), self._storing(upload, target, replaced):
                    if tag == FINAL:
                        for path in (path for path in replaced if not _has_same_bytes(path, upload)):
                            self._back_up(path, scan.id, tag, self.get_label_info(scan.id, tag))
                        store_submit(self.folder, checksum, info)  # the names are there before the file is
                        self.catalog.trust_label(scan)
        return scan.id

    def update_image_info(self, image_id: str, info: Info) -> None:
        """Add to the record as it is now on the disk, since a scoring process must not undo a Submit."""
        with as_http_errors(), self.catalog.editing():
            scan = self._find_or_404(image_id)
            self._save_info(scan, image=scan.info | info)

    def update_label_info(self, label_id: str, label_tag: str, info: Info) -> None:
        with as_http_errors(), self.catalog.editing():
            scan, tag = self._find_or_404(label_id), tag_name(label_tag)
            if tag not in scan.labels:
                raise HTTPException(404, f"The scan {label_id!r} has no label with the tag {tag!r}.")
            self._save_info(scan, labels={tag: scan.record["labels"][tag]["info"] | info})

    def remove_image(self, image_id: str) -> None:
        """Delete a scan and its labels. A scan of several files is only moved away, as others may lie among them."""
        with as_http_errors(), self.catalog.editing():
            scan = self._find_or_404(image_id)
            if scan.is_one_file:
                scan.path.unlink(missing_ok=True)
            else:
                self._move_to_backups(scan, self._files_of(scan))
            for tag, path in scan.labels.items():
                self._remove_label(path, scan.id, tag)
            self.catalog.sync([scan.id], _entries_of(scan), self._folders_of(scan))

    def remove_label(self, label_id: str, label_tag: str) -> None:
        with as_http_errors(), self.catalog.editing():
            if uri := self.get_label_uri(label_id, label_tag):
                self._remove_label(Path(uri), self._find_or_404(label_id).id, tag_name(label_tag))
                self.catalog.sync([], [(tag_name(label_tag), Path(uri).name)])

    def set_name(self, name: str) -> None:
        self._set_property("name", name)

    def set_description(self, description: str) -> None:
        self._set_property("description", description)

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        labelled = [scan for scan in self._scans() if FINAL in scan.labels]
        if not labelled:
            raise HTTPException(404, "There is no labelled scan to download yet.")
        most = limit_cases if limit_cases and limit_cases > 0 else None
        with as_http_errors():
            return str(write_dataset_zip(labelled[:most], self.catalog.records.as_json()))

    def _find_or_404(self, image_id: str, advice: str = "") -> Scan:
        if scan := self.catalog.find(image_id):
            return scan
        raise HTTPException(404, f"There is no scan {image_id!r} in {self.folder}. {advice}".strip())

    def _namesake(self, image_id: str, extension: str) -> Scan | None:
        """Return the scan that an upload would replace. On Windows and macOS, letter case does not tell files apart."""
        scan = self.catalog.find(image_id)
        if scan is None and self._scan_path(image_id, extension).exists():
            name = scan_name(image_id).casefold()
            return next((each for each in self._scans() if scan_name(each.id).casefold() == name), None)
        return scan

    def _scan_path(self, image_id: str, extension: str) -> Path:
        return self.catalog.file_index.scans / (image_id + extension)

    def _store_same_scan(self, scan: Scan, upload: Path, extension: str, info: Info) -> None:
        """Update the info of a scan that was uploaded again. Its file is replaced only if the voxels' order differs.

        The sender states clicks in its own order, and Slicer reverses the slices of a left-handed volume on loading.
        """
        target, is_reordered = self._scan_path(scan.id, extension), _is_reordered(scan.path, upload)
        if not (is_reordered and scan.is_one_file and extension != DICOM and target not in scan.namesakes):
            if is_reordered:
                logger.warning("%s has another voxel order than its upload. Clicks and boxes go by its own.", scan.id)
            self._save_info(scan, image=info)
            return
        record = scan.record | {"image": {"ext": extension, "info": info | {"name": target.name}}}
        entries = [(SCANS, target.name), (SCANS, scan.path.name)]
        with self.catalog.saving({scan.id: record}, entries), self._storing(upload, target, [scan.path]):
            self._back_up(scan.path, scan.id, SCANS, scan.info)

    def _store_new_scan(self, image_id: str, upload: Path, extension: str, info: Info, old: Scan | None) -> None:
        """Store a new scan. If it replaces an `old` one, that and its labels go to the backups."""
        target = self._scan_path(image_id, extension)
        if target.name.lower().endswith(SEGMENTATION):
            raise LowmemError(f"{target.name} is the name of a segmentation. Give the scan another name.")
        if old:
            _require_readable(upload, old)
        old_labels = self.catalog.file_index.files(scan_name(image_id)) if old else {}
        labels = [(tag, path) for tag, paths in old_labels.items() if tag != SCANS for path in paths]
        old_files = self._files_of(old) if old and not old.is_one_file else []
        replaced = [path for path in {target, old.path if old else target} if path.is_file() and path not in old_files]
        info = info | {"ts": int(time.time()), "name": target.name}
        record = {"image": {"ext": "" if extension == DICOM else extension, "info": info}, "labels": {}}
        entries = [(SCANS, target.name), *((tag, path.name) for tag, path in labels)]
        entries += _entries_of(old) if old else []
        folders = {*self._folders_of(old), *([LOOSE] if extension == DICOM else [])}
        with self.catalog.saving({image_id: record}, entries, folders), self._storing(upload, target, replaced):
            for path in replaced:
                self._back_up(path, image_id, SCANS, old.info if old else {})
            for tag, path in (each for each in labels if each[1].is_file()):
                self._back_up(path, image_id, tag, self.get_label_info(image_id, tag))
            if old and old_files:
                self._move_to_backups(old, old_files)
            for tag, path in labels:
                backups = self._backup_folder(image_id, tag)
                logger.warning("%s is another scan now, so its label is moved to %s", image_id, backups)
                self._remove_label(path, image_id, tag)

    def _remove_label(self, path: Path, image_id: str, tag: str) -> None:
        """Delete a label file. A label that is a folder moves to the backups instead."""
        if path.is_dir():
            move_away([path], path.parent, self._backup_folder(image_id, tag))
        else:
            path.unlink(missing_ok=True)

    def _backup_folder(self, image_id: str, tag: str) -> Path:
        return self.folder / BACKUPS / (f"labels/{tag}" if tag else "") / image_id

    @contextmanager
    def _storing(self, upload: Path, target: Path, replaced: list[Path]) -> Iterator[None]:
        """Copy an upload to the disk, run the block, and then put the upload in the place of the `replaced` files."""
        needed = sum(path.stat().st_size for path in (upload, *replaced))
        require_disk(self.folder, needed, f"storing {target.name}", spare=False)
        with upload.open("rb") as source, atomic_write(target) as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
            yield
        for path in replaced:
            if path.exists() and not path.samefile(target):  # on macOS, both Unicode forms name one file
                path.unlink()

    def _save_info(self, scan: Scan, image: Info | None = None, labels: dict[str, Info] | None = None) -> None:
        """Save new `info` for a scan, or for its labels by tag."""
        changed = {tag: scan.record["labels"][tag] | {"info": info} for tag, info in (labels or {}).items()}
        image_record = scan.record["image"] | {"info": scan.info if image is None else image}
        with self.catalog.saving({scan.id: {"image": image_record, "labels": scan.record["labels"] | changed}}):
            pass

    def _set_property(self, key: str, value: str) -> None:
        with as_http_errors(), self.catalog.editing():
            self.catalog.records.properties[key] = as_strict_json(value)
            self.catalog.records.write()

    def _back_up(self, path: Path, image_id: str, tag: str, info: Info) -> None:
        folder = self._backup_folder(image_id, tag)
        copy = keep_copy(path, folder, split_name(path)[1] or path.suffix)
        write_json(copy.with_name(f"{copy.name}.json"), info)
        if split_name(path)[1] in DETACHED:
            with suppress(LowmemError):
                for data in open_volume(path).source.files:
                    keep_copy(data, folder / "data" / data.name, data.suffix)

    def _files_of(self, scan: Scan) -> list[Path]:
        """Return a scan's files within the studies folder. They are not known if the scan cannot be read."""
        try:
            files = open_volume(scan.path).files
        except LowmemError as error:
            raise LowmemError(f"The files of {scan.id} have to be moved away by hand. {error}") from error
        return [path for path in files if path.is_relative_to(self.catalog.root) and ".." not in path.parts]

    def _move_to_backups(self, scan: Scan, files: list[Path]) -> None:
        folder = move_away(files, self.catalog.root, self._backup_folder(scan.id, SCANS))
        logger.warning("The files of %s are moved to %s", scan.id, folder)

    def _folders_of(self, scan: Scan | None) -> list[str]:
        """Return the top-level folder in which a DICOM series was found, or nothing for any other scan."""
        folder = self.catalog.series.folder_of(scan_name(scan.id), scan.path) if scan else None
        return [] if folder is None else [folder]

    def _add_missing_checksums(self) -> None:
        """Store the segments' names by checksum for labels that were submitted to a server that recorded none."""

        def without_checksum() -> list[tuple[Scan, Info]]:
            infos = ((scan, scan.record["labels"][FINAL]["info"]) for scan in self._scans() if FINAL in scan.labels)
            return [(scan, info) for scan, info in infos if CHECKSUM not in info and submitted_names(info)]

        if without_checksum():
            # A fault is only logged, since the names in the records still serve.
            with suppress(HTTPException), as_http_errors(), self.catalog.editing():
                changes = {}
                for scan, info in without_checksum():
                    store_submit(self.folder, checksum := hash_files([scan.labels[FINAL]]), info)
                    label = scan.record["labels"][FINAL] | {"info": info | {CHECKSUM: checksum}}
                    changes[scan.id] = scan.record | {"labels": scan.record["labels"] | {FINAL: label}}
                with self.catalog.saving(changes):
                    pass


def _entries_of(scan: Scan) -> list[FolderEntry]:
    return [(tag, path.name) for tag, path in {SCANS: scan.path, **scan.labels}.items()]


def _has_same_bytes(path: Path, upload: Path) -> bool:
    return path.is_file() and filecmp.cmp(upload, path, shallow=False)


def _is_same_scan(path: Path, upload: Path) -> bool:
    with suppress(LowmemError):
        return _has_same_bytes(path, upload) or is_same_scan(open_volume(upload), open_volume(path))
    return False


def _is_reordered(path: Path, upload: Path) -> bool:
    with suppress(LowmemError):  # two equal files may be damaged
        return open_volume(path).slicer_geometry.ras_axes != open_volume(upload).slicer_geometry.ras_axes
    return False


def _require_readable(upload: Path, old: Scan) -> None:
    """A damaged upload must not take the place of a scan, and with it of its labels."""
    try:
        volume = open_volume(upload)
        for _ in volume.read_slabs([1] * volume.geometry.shape[2]):
            pass
    except LowmemError as error:
        raise LowmemError(f"{old.id} is not replaced. {str(error).replace(str(upload), 'The upload')}") from error
