"""Serve a DICOMweb archive as the studies. A submitted label is a SEG there, and all other labels stay on this disk."""

import io
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from lowmem import LowmemError
from lowmem.archive.connection import ArchiveError
from lowmem.archive.local_files import LocalInstance, find_instances
from lowmem.archive.search import Series, Study, is_uid
from lowmem.archive.store import check_studies, store_instance
from lowmem.cache.keys import hash_files
from lowmem.cache.store import Cache
from lowmem.data.case import Case, Found
from lowmem.data.submissions import CHECKSUM, submitted_names
from lowmem.errors import DiskError
from lowmem.utils.atomic import atomic_write, copy_file, replace_patiently, write_json
from lowmem.utils.backups import BACKUPS, keep_copy, move_away
from lowmem.utils.progress import with_progress
from lowmem.volumes.dicom.headers import read_tags
from lowmem.volumes.dicom.label_files import SEG
from lowmem.volumes.files import open_volume
from lowmem.volumes.names import LAYERED, extension_of
from lowmem_app.datastore.archive_index import Segmentation
from lowmem_app.datastore.archive_labels import Declared, write_raw_label, write_seg_as_nrrd, write_submit_as_seg
from lowmem_app.datastore.archive_queries import UNSENT, ArchiveScans
from lowmem_app.datastore.export import write_dataset_zip
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.datastore.queries import tag_name
from lowmem_app.datastore.uploads import uploaded_extension
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import as_strict_json
from lowmem_app.utils.temp_files import temp_folder

logger = logging.getLogger(__name__)

Info = dict[str, Any]
WARNINGS = "warnings"  # the key in a submitted label's `info` for what was noticed while its SEG was written
_INSTANCES = "SOPInstanceUIDs"  # the key there for the SEG files that it equals. MONAI Label's own Submit has none.
_RAW = ".bin"
_PREDICTED = "original"  # the tag of the masks that a batch stores
_BAD_GATEWAY = 502


class ArchiveStudies(ArchiveScans):
    """Labels are converted through a `new_cache`. `declared` names the values of a label that comes without names."""

    def __init__(self, studies: str, new_cache: Callable[[], Cache], declared: Callable[[], Declared] = list) -> None:
        super().__init__(studies)
        self._new_cache, self._declared = new_cache, declared

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: Info) -> str:
        """Store a label. A final one goes to the archive, and is first copied to where no failure can lose it."""
        upload, tag, info = Path(label_filename), tag_name(label_tag), as_strict_json(label_info or {})
        if not is_uid(image_id):
            self._refuse_unknown(image_id)
        with as_http_errors(), self.downloads.lock(f"{image_id}.label"):
            is_raw = upload.suffix.lower() == _RAW
            if not is_raw:
                uploaded_extension(upload, is_scan=False)
            if tag == FINAL:
                self._submit(image_id, self._back_up(upload, image_id, FINAL, info), info)
            else:
                self._keep(image_id, tag, self._as_volume(upload, self.require(image_id).path), info)
        return image_id

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        tags = [tag for tag in self._record(image_id)["labels"] if tag != FINAL and self._stored_path(image_id, tag)]
        return dict.fromkeys([*tags, FINAL] if self.index.labels_of(image_id) else tags, image_id)

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(tag_name(tag), "")

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        """Return a label's file. The archive's latest SEG becomes a .seg.nrrd, unless it was submitted from here."""
        if (tag := tag_name(label_tag)) != FINAL:
            return str(self._stored_path(label_id, tag) or "")
        if not self.index.labels_of(label_id):
            return ""
        with self.downloads.lock(f"{label_id}.label"):
            if (labels := self.index.labels_of(label_id)) and not self._is_stored(label_id, labels[-1]):
                self._read_back(label_id, labels[-1])
            return str(self._stored_path(label_id, FINAL) or "")

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> io.BytesIO | None:
        return io.BytesIO(Path(path).read_bytes()) if (path := self.get_label_uri(label_id, label_tag)) else None

    def get_label_info(self, label_id: str, label_tag: str) -> Info:
        return self._stored_info(label_id, tag_name(label_tag)) if self.get_label_uri(label_id, label_tag) else {}

    def update_label_info(self, label_id: str, label_tag: str, info: Info) -> None:
        if not self.get_label_uri(label_id, tag := tag_name(label_tag)):
            raise HTTPException(404, f"The scan {label_id!r} has no label with the tag {tag!r}.")
        self._change(label_id, lambda record: record["labels"][tag]["info"].update(info))

    def remove_label(self, label_id: str, label_tag: str) -> None:
        if (tag := tag_name(label_tag)) == FINAL and (labels := self.index.labels_of(label_id)):
            raise HTTPException(
                409, f"The label is the series {labels[-1].uid} of the archive. Delete it there, or Submit another."
            )
        self._forget(label_id, tag)

    def remove_image(self, image_id: str) -> None:
        """Delete what has been downloaded or predicted of a scan. The archive keeps the scan and its labels."""
        if not is_uid(image_id):
            self._refuse_unknown(image_id)
        for tag in self._record(image_id)["labels"]:
            self._forget(image_id, tag)
        self.downloads.remove(image_id)

    def datalist(self, full_path: bool = True) -> list[dict[str, Any]]:
        pairs = ((self.get_image_uri(uid), self.get_label_uri(uid, FINAL)) for uid in self.get_labeled_images())
        return [{"image": image, "label": label} for image, label in pairs]

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        if not (labelled := self.get_labeled_images()):
            raise HTTPException(404, "There is no labelled scan to download yet.")
        scans = [
            replace(self.require(uid), path=Path(self.get_image_uri(uid)), labels={FINAL: Path(label)})
            for uid in labelled[: limit_cases if limit_cases and limit_cases > 0 else None]
            if (label := self.get_label_uri(uid, FINAL))
        ]
        return str(write_dataset_zip(scans, self.records_as_json()))

    def cases(self) -> list[Case]:
        """List the archive anew, and download each labelled series with its latest label, for Train."""
        self.index.refresh()
        scans, found = self.index.scans, Found(notes=[fault for _, fault in self.index.unreadable.values()])
        found.notes += [f"The archive has not taken the Submit {path}, so it is not used." for path in self.unsent()]
        labelled = sorted(self.index.labelled())
        for uid in with_progress(labelled, len(labelled), "Downloading labelled series"):
            try:
                self.downloads.scan(scans[uid])
                found.cases.append(self.case_of(uid, found.notes))
            except (ArchiveError, DiskError):
                raise
            except LowmemError as error:
                fault = f"{self.title(uid)} or its label cannot be downloaded. {error}"
                found.cases.append(Case(uid, self.folder / uid, self.folder / uid, fault=fault, title=self.title(uid)))
        return found.cases_with_notes()

    def case_of(self, image_id: str, notes: list[str]) -> Case:
        """Return a scan with the label that counts, in files that no Submit changes. Add any warnings to `notes`."""
        if not (labels := self.index.labels_of(image_id)):
            raise LowmemError("The archive no longer has its label.")
        label, title = labels[-1], self.title(image_id)
        case = Case(image_id, self.folder / image_id, self.downloads.label_folder(label.uid), title=title)
        if label.is_automatic:
            notes.append(f"The label of {title} is used, though it is marked as made by a program.")
        if not label.is_submit and any(each.is_submit for each in labels):
            notes.append(f"The label of {title} is another program's later SEG ({label.uid}), and not your Submit.")
        with self.downloads.lock(f"{image_id}.label"):
            info, path = self._stored_info(image_id, FINAL), self._stored_path(image_id, FINAL)
            # MONAI Label's own Submit misnames the segments after an empty one, so the file that it got comes first.
            if path and _INSTANCES not in info and self._is_stored(image_id, label):
                copy_file(path, copy := case.label / f"submitted{extension_of(path)}")
                return replace(case, label=copy, names=submitted_names(info))
        if label.is_stock:
            notes.append(
                f"The label of {title} was stored by MONAI Label's own Submit, which misnames the segments that "
                "follow an empty one. Check its names, and Submit it again."
            )
        first, *more = self.downloads.label(label, image_id)
        return replace(case, label=first, more_labels=tuple(more))

    def _submit(self, image_id: str, kept: Path, info: Info) -> None:
        try:
            folder = self._with_current_patient(image_id)
            label = self._as_volume(kept, folder)
            instance, warnings = self._write_seg(image_id, folder, label, info)
        except (LowmemError, OSError, HTTPException) as error:
            status = _BAD_GATEWAY if isinstance(error, ArchiveError) else getattr(error, "status_code", 400)
            reason = getattr(error, "detail", error)
            raise _logged(status, f"The label is not in the archive. {reason} Your work is kept as {kept}.") from error
        try:
            check_studies(self.index.catalogue, [instance], allows_new=True)
            store_instance(self.connection, self.index.catalogue, instance)
        except LowmemError as error:
            advice = f"Submit again, or send it with: lowmem archive store {self.name()} {instance.path.parent}"
            message = f"The label is not in the archive. {error} Your work is kept as {instance.path}. {advice}"
            raise _logged(_BAD_GATEWAY, message) from error
        with instance.path.open("rb") as file:
            series = Series(Study(instance.study_uid, instance.patient, ""), instance.series_uid, SEG, "", "", 1)
            self.index.add(stored := Segmentation.of(series, [read_tags(file)]))
        (own := self.downloads.label_folder(stored.uid)).mkdir(parents=True, exist_ok=True)
        replace_patiently(instance.path, own / f"{instance.uid}.dcm")
        with suppress(OSError):
            instance.path.parent.rmdir()
        self._keep(image_id, FINAL, label, info | self._identity(image_id, stored) | {WARNINGS: warnings})

    def _with_current_patient(self, image_id: str) -> Path:
        """Return a scan's folder, whose patient the SEG copies. An archive corrects patients under the same UIDs."""
        self._checked.pop(image_id, None)
        folder = self.require(image_id).path
        listed, downloaded = self._opened.get(image_id), open_volume(folder).series
        if listed and downloaded and listed.study.patient != downloaded.patient:
            self.downloads.remove(image_id)
            self.require(image_id)
        return folder

    def _write_seg(self, image_id: str, folder: Path, label: Path, info: Info) -> tuple[LocalInstance, list[str]]:
        """Write the label as the scan's only unsent SEG. Return that, and any warnings."""
        scan, waiting = open_volume(folder), self.folder / UNSENT / image_id
        assert scan.series is not None
        with suppress(LowmemError):  # Storing will fail too, and say why.
            self.index.refresh_study(scan.series.study)
        replaces = {each.uid: each.study for each in self.index.labels_of(image_id)}
        new = self._backup_folder(image_id, FINAL) / "label.dcm"
        with self._new_cache() as cache:
            warnings = write_submit_as_seg(new, label, info, scan, self._declared(), replaces, cache)
        if earlier := list(waiting.glob("*.dcm")):
            move_away(earlier, waiting, self._backup_folder(image_id, FINAL))
        (instance,) = find_instances([new], all_objects=False)
        waiting.mkdir(parents=True, exist_ok=True)
        replace_patiently(new, path := waiting / f"{instance.series_uid}.dcm")
        return replace(instance, path=path), warnings

    def _read_back(self, image_id: str, label: Segmentation) -> None:
        scan, files = open_volume(self.require(image_id).path), self.downloads.label(label, image_id)
        converted = self.downloads.label_folder(label.uid) / f".label{LAYERED}"
        with self._new_cache() as cache:
            names = write_seg_as_nrrd(converted, files, scan, cache)
        segments = [{"name": name, "idx": value} for value, name in enumerate(names, start=1)]
        self._keep(image_id, FINAL, converted, {"label_info": segments} | self._identity(image_id, label))
        converted.unlink()

    def _identity(self, image_id: str, label: Segmentation) -> Info:
        """Return the keys of a label's `info` that tie it to its SEG."""
        scan = self.get_image_info(image_id)
        tags = {key: scan.get(key) for key in ("Modality", "PatientID", "StudyInstanceUID")}
        return tags | {"SeriesInstanceUID": label.uid, _INSTANCES: sorted(label.labels[image_id])}

    def _is_stored(self, image_id: str, label: Segmentation) -> bool:
        """Tell whether the scan's file of a final label holds this very label, with its names."""
        info = self._stored_info(image_id, FINAL)
        is_whole = info[_INSTANCES] == sorted(label.labels[image_id]) if _INSTANCES in info else submitted_names(info)
        return bool(is_whole and info.get("SeriesInstanceUID") == label.uid and self._stored_path(image_id, FINAL))

    def _stored_info(self, image_id: str, tag: str) -> Info:
        return self._record(image_id)["labels"].get(tag, {}).get("info", {})

    def _stored_path(self, image_id: str, tag: str) -> Path | None:
        label = self._record(image_id)["labels"].get(tag)
        return path if label and (path := self.folder / "labels" / tag / (image_id + label["ext"])).is_file() else None

    def _as_volume(self, upload: Path, scan: Path) -> Path:
        if upload.suffix.lower() != _RAW:
            return upload
        write_raw_label(target := temp_folder() / f"{upload.stem}.nii.gz", upload, open_volume(scan))
        return target

    def _keep(self, image_id: str, tag: str, file: Path, info: Info) -> None:
        """Make `file` the scan's label on this disk. The old one goes once that is copied, and its record first."""
        target = self.folder / "labels" / tag / (image_id + extension_of(file))
        with file.open("rb") as source, atomic_write(target) as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            self._forget(image_id, tag)
        info = info | {"ts": int(time.time()), "name": target.name, CHECKSUM: hash_files([target])}
        label = {"ext": extension_of(file), "info": info}
        self._change(image_id, lambda record: record["labels"].update({tag: label}))

    def _forget(self, image_id: str, tag: str) -> None:
        path, info = self._stored_path(image_id, tag), self._stored_info(image_id, tag)
        is_in_archive = tag == FINAL and _INSTANCES in info
        if path and tag != _PREDICTED and not is_in_archive:
            self._back_up(path, image_id, tag, info)
        if tag in self._record(image_id)["labels"]:
            self._change(image_id, lambda record: record["labels"].pop(tag, None))
        if path:
            path.unlink(missing_ok=True)

    def _backup_folder(self, image_id: str, tag: str) -> Path:
        return self.folder / BACKUPS / "labels" / tag / image_id

    def _back_up(self, path: Path, image_id: str, tag: str, info: Info) -> Path:
        copy = keep_copy(path, self._backup_folder(image_id, tag), extension_of(path) or _RAW)
        write_json(copy.with_name(f"{copy.name}.json"), info)
        return copy


def _logged(status: int, message: str) -> HTTPException:
    logger.error("%s", message)
    return HTTPException(status, message)
