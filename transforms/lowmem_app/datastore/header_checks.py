"""Find out in the background which scans cannot be opened, and what is wrong with their labels."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from lowmem import LowmemError
from lowmem.cache.keys import file_signature
from lowmem.volumes.files import open_volume
from lowmem_app.datastore.catalog import Catalog
from lowmem_app.datastore.pairing import FINAL, Scan

logger = logging.getLogger(__name__)

LabelCheck = Callable[[str], list[str]]  # It gives the warnings about the label of the scan with this id.
_WANTED_SECONDS = 15  # The work ends this long after the last call of `start`.
_AGAIN_SECONDS = 30  # After this time, the files are looked at again. One may have been overwritten.


@dataclass(frozen=True)
class HeaderCheck:
    scan: Scan
    signature: str
    error: str = ""  # It says why the scan cannot be opened.
    warnings: tuple[str, ...] = ()


class HeaderChecks:
    """Headers are read only while someone asks for the results, and only while `is_busy` is false."""

    def __init__(self, catalog: Catalog, label_check: Callable[[], LabelCheck], is_busy: Callable[[], object]) -> None:
        self._catalog, self._label_check, self._is_busy = catalog, label_check, is_busy
        self._checks: dict[str, HeaderCheck] = {}
        self._working = threading.Lock()
        self._wanted_until = self._fresh_until = 0.0

    def of(self, scan: Scan) -> HeaderCheck | None:
        """Return the check of a scan with these files and this label's record, or None if there is none yet."""
        check = self._checks.get(scan.id)
        return check if check and check.scan is scan else None

    def start(self, has_unchecked: bool) -> None:
        self._wanted_until = time.monotonic() + _WANTED_SECONDS
        if (has_unchecked or time.monotonic() > self._fresh_until) and self._working.acquire(blocking=False):
            threading.Thread(target=self._work, name="Header checks", daemon=True).start()

    def _work(self) -> None:
        try:
            scans, check_label = list(self._catalog.scans.values()), self._label_check()
            for gone in self._checks.keys() - {scan.id for scan in scans}:
                del self._checks[gone]
            for scan in scans:
                if time.monotonic() > self._wanted_until or self._is_busy():
                    return
                signature = file_signature(scan.path, *filter(None, [scan.labels.get(FINAL)]))
                if not ((check := self.of(scan)) and check.signature == signature):
                    start = time.thread_time()
                    self._checks[scan.id] = self._check(scan, signature, check_label)
                    time.sleep(time.thread_time() - start)  # This leaves half of the time to requests.
            self._fresh_until = time.monotonic() + _AGAIN_SECONDS
        finally:
            self._working.release()

    def _check(self, scan: Scan, signature: str, check_label: LabelCheck) -> HeaderCheck:
        try:
            notes = open_volume(scan.path).notes
            warnings = [*notes, *scan.warnings, *self._catalog.series_warnings(scan), *check_label(scan.id)]
        except (LowmemError, OSError) as error:
            return HeaderCheck(scan, signature, str(error))
        except Exception as error:  # One scan must not keep the others from being checked.
            logger.exception("%s cannot be checked.", scan.id)
            return HeaderCheck(scan, signature, repr(error))
        return HeaderCheck(scan, signature, warnings=tuple(dict.fromkeys(warnings)))
