"""Keep the lists of an archive's scans and of their labels, without making /info wait for the archive.

A search tells which SEG series there are, but only a SEG's header tells which scan it labels, and who made it. So each
header is read once, and what it says is stored for the next start and for Train's process.
"""

import json
import logging
import math
import re
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import Dataset

from lowmem import LowmemError
from lowmem.archive.connection import ArchiveError, Connection
from lowmem.archive.frames import SeriesInFrames
from lowmem.archive.search import Catalogue, Series, Study, is_uid
from lowmem.archive.transfer import seg_header
from lowmem.utils.atomic import write_json
from lowmem.utils.progress import with_progress
from lowmem.volumes.dicom.headers import reading
from lowmem.volumes.dicom.label_files import SEG, is_ours, text_of

logger = logging.getLogger(__name__)

FORMAT = 1
PROGRAM = "MONAI Label"  # the ManufacturerModelName of a Submit's SEG
LEAST_PAUSE_SECONDS = 10.0
_PAUSE_FACTOR = 10  # Listing keeps a large archive busy for at most a tenth of the time.
_LATE_SECONDS = 600  # An archive may take this long to list what it has stored.
_RETRY_SECONDS = 300  # after a header could not be read
_HEADERS_PER_SAVE = 200
_NO_SCANS = {SEG, "RTSTRUCT", "RTPLAN", "RTRECORD", "REG", "SR", "PR", "KO", "DOC", "RWV"}
_STOCK_DESCRIPTION = "MONAI Label - Image segmentation"


class Segmentation(NamedTuple):
    """This is what the headers of one SEG series say."""

    uid: str
    study: str
    stated_instances: int
    labels: dict[str, list[str]]  # the UIDs of its instances, by the scan that they label. A model's masks are none.
    created: str  # the date and the time, as DICOM spells them
    replaces: list[str]  # the SEG series that were there before this Submit
    is_stock: bool  # MONAI Label's own Submit has written it, with dcmqi
    is_submit: bool  # A server of this app has written it.
    is_automatic: bool  # Another program has marked all its segments as made by a program.
    kept_until: float = 0  # A list that was begun before this time may lack it.

    @classmethod
    def of(cls, series: Series, headers: Iterable[Dataset]) -> "Segmentation":
        labels: dict[str, list[str]] = {}
        created, replaces, is_stock, is_submit, kinds = "", list[str](), False, False, set[str]()
        for header in (each for each in headers if not is_ours(each)):
            with reading(Path(series.uid)):
                scans = [text_of(item, "SeriesInstanceUID") for item in header.get("ReferencedSeriesSequence") or ()]
                if not any(scans):
                    logger.warning("The SEG series %s does not name the series that it labels.", series.uid)
                    continue
                labels.setdefault(next(filter(None, scans)), []).append(str(header.SOPInstanceUID))
                times = (text_of(header, f"{at}Date") + text_of(header, f"{at}Time") for at in ("Content", "Series"))
                created = max(created, re.sub(r"\D", "", next(filter(None, times), "")))
                is_stock |= text_of(header, "ContentDescription") == _STOCK_DESCRIPTION
                kinds |= {text_of(item, "SegmentAlgorithmType") for item in header.get("SegmentSequence") or ()}
                if text_of(header, "ManufacturerModelName") == PROGRAM:
                    is_submit = True
                    replaces += [item.SeriesInstanceUID for item in header.get("RelatedSeriesSequence") or ()]
        marks = is_stock, is_submit, kinds == {"AUTOMATIC"} and not (is_stock or is_submit)
        return cls(series.uid, series.study.uid, series.stated_instances, labels, created, replaces, *marks)

    @property
    def series(self) -> Series:
        return Series(Study(self.study, "", ""), self.uid, SEG, "", "", self.stated_instances)


class ArchiveIndex:
    """The index answers from memory. In a server, a question that finds it old has a thread list the archive anew."""

    def __init__(
        self, connection: Connection, path: Path, filters: Mapping[str, Any], most_pause: float, by_frame: bool = False
    ) -> None:
        self.connection, self.catalogue = connection, Catalogue(connection)
        self.scans: dict[str, Series] = {}  # those that match the filters. It is replaced, and never changed.
        self.fault = ""  # why the last listing failed
        self.unreadable: dict[str, tuple[float, str]] = {}  # when and why the header of a SEG series was not read
        self._path, self._filters, self._most_pause, self._by_frame = path, filters, most_pause, by_frame
        self._segmentations: dict[str, Segmentation] = {}
        self._by_scan: dict[str, set[str]] = {}
        self._due, self._has_scans, self._is_served, self._is_saved = -math.inf, False, False, True
        self._lock, self._listing = threading.RLock(), threading.Lock()
        with suppress(OSError, ValueError, KeyError, TypeError):  # The file only saves time.
            if (stored := json.loads(path.read_bytes()))["format"] == FORMAT:
                for each in [Segmentation(**fields) for fields in stored["segmentations"]]:
                    self._put(each)
        self._is_saved = True

    def serve(self, wait_seconds: float) -> None:
        """List the archive in threads from now on, and wait a while for the first list."""
        self._is_served = True
        self.refresh_soon(wait_seconds)

    def refresh_soon(self, wait_seconds: float = 0) -> None:
        """Have a thread list the archive anew if that is due."""
        if time.monotonic() >= self._due and not self._listing.locked():
            (thread := threading.Thread(target=self._refresh_quietly, name="Archive", daemon=True)).start()
            thread.join(wait_seconds)

    def expire(self) -> None:
        self._due = -math.inf

    def require_lists(self) -> None:
        """Wait for the archive only if a server has no list of scans yet, or another process has an old one."""
        if self._is_served:
            if not self._has_scans:
                self._list_scans()
            self.refresh_soon()
        elif self.fault or time.monotonic() >= self._due:
            self.refresh()

    def refresh(self) -> None:
        """List the archive now."""
        with self._listing:
            begun, start = time.time(), time.monotonic()
            pause = LEAST_PAUSE_SECONDS
            try:
                self._list_scans()
                listed = self.catalogue.matching_series({"Modality": SEG})
                pause = max(pause, _PAUSE_FACTOR * (time.monotonic() - start))
                self._take(listed, begun)
                self.fault = ""
            except LowmemError as error:
                self.fault = str(error)
                raise
            finally:
                self._due = time.monotonic() + min(pause, self._most_pause)

    def refresh_study(self, study: str) -> None:
        """List the labels of one study now, which is quick however large the archive is."""
        begun = time.time()
        self._take(self.catalogue.series(Study(study, "", "")), begun, study)

    def look_up(self, uid: str) -> Series | None:
        """Ask the archive for a scan. It need not match the filters, since OHIF can open any series."""
        found = self.catalogue.matching_series({"SeriesInstanceUID": uid}) if is_uid(uid) else []
        return next((each for each in found if each.uid == uid and _is_scan(each)), None)

    def labelled(self) -> set[str]:
        """Return the listed scans that have a label."""
        with self._lock:
            return self._by_scan.keys() & self.scans.keys()

    def labels_of(self, scan: str) -> list[Segmentation]:
        """Return a scan's labels. The last counts.

        Whatever their dates, a person's label wins over a program's, and a Submit over those that it found.
        """
        with self._lock:
            labels = [self._segmentations[uid] for uid in self._by_scan.get(scan, ())]
        replaced = {uid for label in labels for uid in label.replaces}
        return sorted(
            labels, key=lambda each: (not each.is_automatic, each.uid not in replaced, each.created, each.uid)
        )

    def holds(self, segmentation: str) -> bool:
        return segmentation in self._segmentations

    def add(self, segmentation: Segmentation) -> None:
        """Enter a label that has just been stored."""
        self._put(segmentation._replace(kept_until=time.time() + _LATE_SECONDS))
        self._save()
        if segmentation.labels.keys() - self.scans.keys():  # Its scan may be newer than the list.
            self.expire()

    def _refresh_quietly(self) -> None:
        known = self.fault
        try:
            self.refresh()
        except LowmemError as error:
            if str(error) != known:
                logger.warning("The lists of scans and labels are not current. %s", error)

    def _list_scans(self) -> None:
        self.scans = {each.uid: each for each in self.catalogue.matching_series(self._filters) if _is_scan(each)}
        self._has_scans = True

    def _take(self, series: list[Series], begun: float, study: str | None = None) -> None:
        """Bring the index into line with a list of the whole archive or of one `study`, which was `begun` then."""
        listed = {each.uid: each for each in series if each.modality == SEG and _has_uids(each)}
        with self._lock:
            for old in [each for each in self._segmentations.values() if study in (None, each.study)]:
                if old.uid in listed:
                    self._is_saved &= old.kept_until <= time.time()
                    self._segmentations[old.uid] = old._replace(kept_until=begun)
                elif old.kept_until <= begun:
                    self._drop(old.uid)
            if study is None:
                self.unreadable = {uid: each for uid, each in self.unreadable.items() if uid in listed}
            unread = [each for each in listed.values() if self._is_unread(each)]
        try:
            for done, each in enumerate(with_progress(unread, len(unread), "Reading the archive's labels"), start=1):
                self._read(each)
                if done % _HEADERS_PER_SAVE == 0:
                    self._save()
        finally:
            self._save()

    def _is_unread(self, series: Series) -> bool:
        if (failure := self.unreadable.get(series.uid)) and time.monotonic() < failure[0] + _RETRY_SECONDS:
            return False
        known = self._segmentations.get(series.uid)
        return known is None or series.stated_instances not in (0, known.stated_instances)

    def _read(self, series: Series) -> None:
        try:
            self._put(Segmentation.of(series, self._headers(series))._replace(kept_until=time.time()))
            fault = ""
        except ArchiveError:
            raise
        except LowmemError as error:
            fault = f"The SEG series {series.uid} of the patient {series.study.patient!r} is left out. {error}"
            logger.warning("%s", fault)
        with self._lock:
            others = {uid: each for uid, each in self.unreadable.items() if uid != series.uid}
            self.unreadable = others | ({series.uid: (time.monotonic(), fault)} if fault else {})

    def _headers(self, series: Series) -> Iterable[Dataset]:
        if not self._by_frame:
            return (seg_header(self.connection, series, uid) for uid in self.catalogue.instances(series))
        frames = SeriesInFrames(self.connection, series)
        return map(frames.header, frames.uids)

    def _put(self, segmentation: Segmentation) -> None:
        with self._lock:
            self._drop(segmentation.uid)
            self._segmentations[segmentation.uid], self._is_saved = segmentation, False
            for scan in segmentation.labels:
                self._by_scan.setdefault(scan, set()).add(segmentation.uid)

    def _drop(self, uid: str) -> None:
        if old := self._segmentations.pop(uid, None):
            self._is_saved = False
            for scan in old.labels:
                self._by_scan[scan].discard(uid)
                if not self._by_scan[scan]:
                    del self._by_scan[scan]

    def _save(self) -> None:
        with self._lock:
            if self._is_saved:
                return
            segmentations, self._is_saved = list(self._segmentations.values()), True
        try:
            write_json(self._path, {"format": FORMAT, "segmentations": [each._asdict() for each in segmentations]})
        except (OSError, LowmemError) as error:
            logger.warning("The list of labels is not stored, so the next start reads their headers again. %s", error)


def series_title(series: Series) -> str:
    """Return what a person knows a series by, such as "P017, 2024-01-15, CT 2 Abdomen"."""
    date = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", series.study.date)
    kind = " ".join(filter(None, [series.modality, series.number, series.description]))
    return ", ".join(filter(None, [series.study.patient, date, kind])) or series.uid


def _is_scan(series: Series) -> bool:
    return series.modality not in _NO_SCANS and _has_uids(series)


def _has_uids(series: Series) -> bool:
    """They become parts of paths and addresses."""
    return is_uid(series.uid) and is_uid(series.study.uid)
