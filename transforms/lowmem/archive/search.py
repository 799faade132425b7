"""List an archive's studies, series and instances (QIDO-RS), page by page.

Archives match loosely, and pass over filters that they do not know. So every answer is checked against its question.
"""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import requests
from dicomweb_client import DICOMwebClient

from lowmem.archive.connection import URL_ADVICE, ArchiveError, Connection, status_text
from lowmem.errors import LowmemError

logger = logging.getLogger(__name__)

PAGE = 1000
_TRIES = 3
_UID = re.compile(r"(?=.{1,128}\Z)[0-9]+(\.[0-9]+)*")  # The standard allows 64 characters, and anonymisers exceed them.
_ADVICE = {400: URL_ADVICE, 403: "The login may lack the right to search.", 404: URL_ADVICE, 405: URL_ADVICE}
_OF_SERIES = ("SeriesInstanceUID", "Modality", "SeriesNumber", "SeriesDescription", "NumberOfSeriesRelatedInstances")
_OF_STUDY = ("StudyInstanceUID", "PatientID", "StudyDate", "StudyTime")

Row = dict[str, str]


@dataclass(frozen=True)
class Study:
    uid: str
    patient: str
    date: str
    time: str = ""


@dataclass(frozen=True)
class Series:
    study: Study
    uid: str
    modality: str
    number: str
    description: str
    stated_instances: int  # 0 if the archive does not say


def is_uid(text: str) -> bool:
    return bool(_UID.fullmatch(text))


def checked_uid(text: str) -> str:
    """Return a UID that is safe in a URL and as a file's name."""
    if not is_uid(text):
        raise LowmemError(f"{text!r} is not a UID, which has only digits and dots.")
    return text


def json_values(item: Any, keyword: str) -> list[Any]:
    """Return the values of an attribute in DICOM's JSON."""
    tag = DICOMwebClient.lookup_tag(keyword)
    return (item.get(tag) or item.get(tag.lower()) or {}).get("Value") or []


def json_text(item: Any, keyword: str) -> str:
    return "\\".join(str(value) for value in json_values(item, keyword) if value is not None).strip(" \0")


def _queries(patient: str) -> Iterator[str]:
    """Yield the ID itself, unless a query would take it for a list, and then a pattern for its plain characters.

    Orthanc 1.10 does not decode a query, so only the pattern finds an ID with a space, a slash or an accent.
    """
    if not set(patient) & set(",\\"):
        yield patient
    pattern = re.sub(r"[^A-Za-z0-9._-]+", "*", patient)
    if pattern not in (patient, "*"):
        yield pattern


def _series_in(row: Row, study: Study) -> Series:
    uid, modality, number, description, count = (row[keyword] for keyword in _OF_SERIES)
    return Series(study, uid, modality.upper(), number, description, int(count) if count.isdecimal() else 0)


class Catalogue:
    """The catalogue answers what an archive holds."""

    def __init__(self, connection: Connection) -> None:
        self._url, self._client = connection.url, DICOMwebClient(connection.url_of("qido"), connection)
        self._client.set_http_retry_params(retry=False)  # The connection does that.
        self._has_warned = False

    def studies(self, patient: str | None = None, uid: str | None = None) -> list[Study]:
        """Return the studies of exactly this patient or UID or, without either, all of them."""
        if patient is None:
            studies = self._studies({} if uid is None else {"StudyInstanceUID": checked_uid(uid)})
            return [study for study in studies if uid in (None, study.uid)]
        for query in _queries(patient):
            if studies := [study for study in self._studies({"PatientID": query}) if study.patient == patient]:
                return studies
        return []

    def _studies(self, filters: dict[str, str]) -> list[Study]:
        search = functools.partial(self._client.search_for_studies, search_filters=filters)
        try:
            rows = self._rows(search, "StudyInstanceUID", "PatientID", "StudyDate")
        except ArchiveError:
            raise
        except LowmemError as error:
            raise ArchiveError(f"The studies at {self._url} cannot be listed. {error}") from None
        return [Study(row["StudyInstanceUID"], row["PatientID"], row["StudyDate"]) for row in rows]

    def series(self, study: Study) -> list[Series]:
        search = functools.partial(self._client.search_for_series, checked_uid(study.uid))
        return [_series_in(row, study) for row in self._rows(search, *_OF_SERIES)]

    def matching_series(self, filters: Mapping[str, Any]) -> list[Series]:
        """Return the series, of any study, that the archive finds for `filters`. The caller checks that they match."""
        search = functools.partial(self._client.search_for_series, search_filters=dict(filters))
        try:
            rows = self._rows(search, *_OF_SERIES, *_OF_STUDY)
        except ArchiveError:
            raise
        except LowmemError as error:
            raise ArchiveError(f"The series at {self._url} cannot be listed. {error}") from None
        return [_series_in(row, Study(*(row[keyword] for keyword in _OF_STUDY))) for row in rows]

    def instances(self, series: Series) -> list[str]:
        """Return the UIDs of all the series' instances."""
        search = functools.partial(self._client.search_for_instances, series.study.uid, checked_uid(series.uid))
        uids = [checked_uid(row["SOPInstanceUID"]) for row in self._rows(search, "SOPInstanceUID")]
        if not uids or len(uids) < series.stated_instances:
            stated = f" of its {series.stated_instances}" if series.stated_instances else ""
            raise LowmemError(f"The archive lists {len(uids)}{stated} instances. Ask whether it limits its answers.")
        return uids

    def holds(self, study_uid: str, series_uid: str, uid: str) -> bool:
        filters = {"SOPInstanceUID": uid}
        search = functools.partial(self._client.search_for_instances, study_uid, series_uid, search_filters=filters)
        return {"SOPInstanceUID": uid} in self._rows(search, "SOPInstanceUID")

    def _rows(self, search: Callable[..., Any], *keywords: str) -> list[Row]:
        """Return these attributes of all matches, which the first tells apart. A short page need not be the last."""
        for _ in range(_TRIES):  # A match that comes or goes meanwhile shifts the later pages.
            if (rows := self._unshifted_rows(search, keywords)) is not None:
                return rows
        raise LowmemError("The archive's list repeats itself or shifts from page to page, so a part may be missing.")

    def _unshifted_rows(self, search: Callable[..., Any], keywords: tuple[str, ...]) -> list[Row] | None:
        rows: dict[str, Row] = {}
        offset, key, page = 0, keywords[0], list[Row]()
        while True:
            before, page = page, self._page(search, keywords, offset, PAGE)
            by_key = {row[key]: row for row in page}
            if page and by_key.keys() == rows.keys() and len(page) != PAGE:
                if not self._has_warned:
                    logger.warning("The archive %s does not page, so its lists may be cut short.", self._url)
                self._has_warned = True
                break
            if by_key.keys() & rows.keys():
                return None
            # After a deletion, a match has slipped back to the page before.
            if before and (page or len(before) == PAGE):
                seam = self._page(search, keywords, offset - 1, 1)
                if not seam or seam[0][key] != before[-1][key]:
                    return None
            if not page:
                break
            rows |= by_key
            offset += len(page)
        return list(rows.values())

    def _page(self, search: Callable[..., Any], keywords: tuple[str, ...], offset: int, limit: int) -> list[Row]:
        try:
            items = search(limit=limit, offset=offset, fields=list(keywords))
            page = [{keyword: json_text(item, keyword) for keyword in keywords} for item in items]
            if all(row[keywords[0]] for row in page):
                return page
        except requests.HTTPError as error:
            advice = _ADVICE.get(error.response.status_code, "")
            raise LowmemError(f"The archive answered {status_text(error.response)}. {advice}".strip()) from None
        except (ValueError, TypeError, AttributeError):
            pass
        raise LowmemError(f"The answer is not DICOMweb's JSON. {URL_ADVICE}")
