"""Answer MONAI Label's questions about an archive's scans, and keep their records."""

import copy
import io
import json
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import HTTPException
from filelock import FileLock
from monailabel.config import settings
from monailabel.interfaces.datastore import Datastore

from lowmem import LowmemError
from lowmem.archive.connection import ArchiveError
from lowmem.archive.search import Series, is_uid
from lowmem.errors import DiskError
from lowmem.volumes.files import open_volume
from lowmem_app.datastore.archive_connection import ServerConnection, download_folder
from lowmem_app.datastore.archive_downloads import Downloads
from lowmem_app.datastore.archive_index import ArchiveIndex, series_title
from lowmem_app.datastore.catalog import strategy_offers
from lowmem_app.datastore.pairing import FINAL, Scan
from lowmem_app.datastore.records import Record, Records
from lowmem_app.utils.params import as_strict_json

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 30.0  # Within this time, the Runs of a user who clicks do not ask the archive about their scan.
UNSENT = "unsent"  # the folder for the SEG files that the archive has not taken


class UnusableScanError(LowmemError):
    """The series has arrived, but is no volume: it lacks slices, or is a localizer or several scans."""


class ScanRow(NamedTuple):
    id: str
    name: str
    is_labelled: bool
    fault: str  # why the scan is refused, or why its last Submit is not in the archive


class ArchiveScans(Datastore):
    """This half of the datastore has the scans, by their series' UIDs. Building it asks the archive nothing."""

    def __init__(self, studies: str) -> None:
        self.folder, self.converts = download_folder(studies), settings.MONAI_LABEL_DICOMWEB_CONVERT_TO_NIFTI
        self.folder.mkdir(parents=True, exist_ok=True)
        by_frame = settings.MONAI_LABEL_DICOMWEB_FETCH_BY_FRAME
        filters, expiry = settings.MONAI_LABEL_DICOMWEB_SEARCH_FILTER, settings.MONAI_LABEL_DICOMWEB_CACHE_EXPIRY
        self.connection = ServerConnection(studies)
        self.index = ArchiveIndex(self.connection, self.folder / ".archive_labels.json", filters, expiry, by_frame)
        self.downloads = Downloads(self.index, self.folder, by_frame)
        self._records, self._records_lock = Records(self.folder), threading.RLock()
        self._opened: dict[str, Series] = {}  # These need not match the search filter.
        self._checked: dict[str, float] = {}  # when the archive was last asked about each usable scan
        self._refused: dict[str, tuple[int, str]] = {}  # the number of instances that a scan had then, and the reason

    def name(self) -> str:
        return self.connection.url

    def description(self) -> str:
        return self.records().properties["description"]

    def set_name(self, name: str) -> None:
        self._set_property("name", name)

    def set_description(self, description: str) -> None:
        self._set_property("description", description)

    def refresh(self) -> None:
        self.index.refresh()

    def status(self) -> dict[str, Any]:
        """Answer from memory, since /info runs on the server's event loop."""
        self.index.refresh_soon()
        completed = len(self.index.labelled())
        tags = Counter(tag for record in list(self.records().objects.values()) for tag in record["labels"])
        counts = {tag: count for tag, count in {**tags, FINAL: completed}.items() if count}
        return {"total": max(len(self.index.scans), completed), "completed": completed, "label_tags": counts}

    def overview(self) -> list[ScanRow]:
        """Describe each scan from memory."""
        self.index.refresh_soon()
        labelled = self.index.labelled()
        unsent = {path.parent.name: f"The archive has not taken its Submit, {path}." for path in self.unsent()}
        return [
            ScanRow(uid, series_title(series), uid in labelled, unsent.get(uid) or self._refusal(series))
            for uid, series in self.index.scans.items()
        ]

    def unsent(self) -> list[Path]:
        """Return the SEG files of the Submits that are still not in the archive."""
        return [path for path in sorted(self.folder.glob(f"{UNSENT}/*/*.dcm")) if not self.index.holds(path.stem)]

    def json(self) -> dict[str, Any]:
        return json.loads(self.records_as_json())

    def records_as_json(self) -> bytes:
        with self._records_lock:
            return self.records().as_json()

    def list_images(self) -> list[str]:
        self.index.require_lists()
        return list(self.index.scans)

    def get_labeled_images(self, label_tag: Any = None, labels: Any = None) -> list[str]:
        return self._listed(lambda: sorted(self.index.labelled()))

    def get_unlabeled_images(self, label_tag: Any = None, labels: Any = None) -> list[str]:
        """Leave out the scans that have been refused, until their series changes."""

        def unlabelled() -> list[str]:
            labelled = self.index.labelled()
            return [uid for uid, each in self.index.scans.items() if uid not in labelled and not self._refusal(each)]

        return self._listed(unlabelled)

    def refuse(self, series: Series, reason: str) -> None:
        """Offer a scan no more, until the list shows that its series has changed or a Run has opened it."""
        self._refused[series.uid] = self.index.scans.get(series.uid, series).stated_instances, reason

    def title(self, image_id: str) -> str:
        return series_title(series) if (series := self.known_series(image_id)) else image_id

    def known_series(self, image_id: str) -> Series | None:
        return self.index.scans.get(image_id) or self._opened.get(image_id)

    def signature(self, image_id: str) -> str:
        """Return a text that changes when the series grows, without downloading it."""
        return f"{image_id} {series.stated_instances}" if (series := self.known_series(image_id)) else ""

    def require(self, image_id: str, advice: str = "") -> Scan:
        """Return a scan with the folder of its checked series, which is downloaded first if need be, or raise 404."""
        folder = self.folder / image_id
        if time.monotonic() > self._checked.get(image_id, -math.inf) + RECHECK_SECONDS or not folder.is_dir():
            try:
                self._open(self.index.look_up(image_id) or self._refuse_unknown(image_id))
            except ArchiveError as error:
                if not any(folder.glob("*.dcm")):
                    raise
                logger.warning("The earlier download of %s is used unchecked. %s", self.title(image_id), error)
            self._checked[image_id] = time.monotonic()
        return Scan(image_id, folder, {}, self._record(image_id), ())

    def get_image_uri(self, image_id: str) -> str:
        """Return what Slicer gets: a NIfTI copy of the series if the settings ask for one, or else its folder."""
        scan = self.require(image_id)
        nifti = self.downloads.as_nifti(scan.id) if self.converts else None
        if scan.id not in self.records().objects or scan.extension != (".nii.gz" if nifti else ""):
            self._change(scan.id, lambda record: record["image"].update(ext=".nii.gz" if nifti else ""))
        return str(nifti or scan.path)

    def get_image(self, image_id: str, params: Any = None) -> io.BytesIO | None:
        path = Path(self.get_image_uri(image_id))
        return io.BytesIO(path.read_bytes()) if path.is_file() else None

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        """OHIF finds a scan by its study. Slicer opens its `path` if it has one, or else downloads it as `name`."""
        image, series = self._record(image_id)["image"], self.known_series(image_id)
        if not (info := image["info"] | (self._tags(series) if series else {})):
            return {}
        info = {key: value for key, value in info.items() if key != "path"} | {"name": f"{image_id}.nrrd"}
        if self.converts and image["ext"] and (path := self.downloads.nifti_path(image_id)).is_file():
            info |= {"name": path.name, "path": str(path)}
        return info | ({"strategy": strategy_offers(info)} if "strategy" in info else {})

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        if not (self.known_series(image_id) or image_id in self.records().objects or self.index.look_up(image_id)):
            self._refuse_unknown(image_id)
        self._change(image_id, lambda record: record["image"]["info"].update(info))

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        raise HTTPException(
            400,
            f"The studies are the archive {self.name()}, which takes no uploaded volume. Store the scan there as "
            "DICOM, and open it with Next Sample.",
        )

    def records(self) -> Records:
        """Return the records as they are on the disk, where a batch or a scoring may have changed them."""
        with self._records_lock:
            if self._records.has_changed():
                self._records.reload()
            return self._records

    def _record(self, image_id: str) -> Record:
        """Return a copy of a scan's record, or a blank one."""
        record = self.records().objects.get(image_id)
        return copy.deepcopy(record) if record else {"image": {"ext": "", "info": {}}, "labels": {}}

    def _change(self, image_id: str, change: Callable[[Record], object]) -> None:
        with FileLock(self.folder / ".lock"), self._records_lock:
            record = self._record(image_id)
            if series := self.known_series(image_id):
                record["image"]["info"] = {"ts": int(time.time())} | record["image"]["info"] | self._tags(series)
            change(record)
            self._records.save({image_id: as_strict_json(record)})
            if self._records.is_behind():
                self._records.write()

    def _set_property(self, key: str, value: str) -> None:
        with FileLock(self.folder / ".lock"), self._records_lock:
            self.records().properties[key] = as_strict_json(value)
            self._records.write()

    def _listed(self, choose: Callable[[], list[str]]) -> list[str]:
        """Ask the archive again before a user is told that there is nothing to label, or nothing to train on."""
        self.index.require_lists()
        if not choose():
            self.index.refresh()
        return choose()

    def _open(self, series: Series) -> None:
        folder = None
        try:
            open_volume(folder := self.downloads.scan(series))
        except (ArchiveError, DiskError):
            raise
        except LowmemError as error:
            self.refuse(series, str(error))
            kind, verb = (UnusableScanError, "used") if folder else (LowmemError, "downloaded")
            raise kind(f"The series {series_title(series)} cannot be {verb}. {error}") from error
        self._refused.pop(series.uid, None)
        self._opened[series.uid] = series

    def _refusal(self, series: Series) -> str:
        instances, reason = self._refused.get(series.uid, (0, ""))
        return reason if instances == series.stated_instances else ""

    def _refuse_unknown(self, image_id: str) -> Series:
        advice = "" if is_uid(image_id) else " A scan's id is its SeriesInstanceUID."
        raise HTTPException(404, f"There is no scan {image_id!r} in the archive {self.name()}.{advice}")

    def _tags(self, series: Series) -> dict[str, str]:
        study = series.study
        tags = {
            "StudyDate": study.date,
            "StudyTime": study.time,
            "Modality": series.modality,
            "PatientID": study.patient,
        }
        return {name: value or "UNK" for name, value in tags.items()} | {
            "StudyInstanceUID": study.uid,
            "SeriesInstanceUID": series.uid,
            "RetrieveURL": f"{self.connection.url_of('wado')}/studies/{study.uid}/series/{series.uid}",
        }
