"""Notice what other programs do to a studies folder, one file at a time."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from watchdog import events
from watchdog.observers import Observer

from lowmem.volumes.names import is_hidden
from lowmem_app.datastore.catalog import Catalog
from lowmem_app.datastore.file_index import SCANS, FolderEntry

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_FIRST_SEARCH_SECONDS = 3  # the server's start waits this long for the DICOM series, and the search then goes on
_FILE_EVENTS = (events.FileCreatedEvent, events.FileDeletedEvent, events.FileMovedEvent, events.FileModifiedEvent)
_EVENTS = [*_FILE_EVENTS, events.DirCreatedEvent, events.DirDeletedEvent, events.DirMovedEvent]


@dataclass
class _Poll:
    """A poll looks at everything, since network drives send no events. The longer it takes, the longer it pauses."""

    look: Callable[[], object]
    least_seconds: float
    pause_factor: float
    most_seconds: float
    due: float = 0.0

    def run_if_due(self) -> None:
        if (start := time.monotonic()) >= self.due:
            self.look()
            end = time.monotonic()
            self.due = end + min(self.least_seconds + self.pause_factor * (end - start), self.most_seconds)


class Watcher(events.FileSystemEventHandler):
    """The watcher keeps a catalog up to date, with one thread for the files and one for the slower DICOM series."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._paths: SimpleQueue[str] = SimpleQueue()
        self._observer: Observer | None = None  # type: ignore[valid-type]
        self._was_present = True
        self._has_searched = threading.Event()
        self._file_poll = _Poll(catalog.sync_all_entries, least_seconds=1, pause_factor=1000, most_seconds=30)
        self._series_poll = _Poll(catalog.search_all_series, least_seconds=10, pause_factor=100, most_seconds=900)

    def start(self) -> None:
        self._observe()
        for step in (self._follow_files, self._follow_series):
            threading.Thread(target=_repeat, args=[step], name="Studies", daemon=True).start()
        if not self._has_searched.wait(_FIRST_SEARCH_SECONDS):
            logger.info("The search for DICOM series goes on. Each is offered as soon as it is found.")

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        for path in filter(None, (event.src_path, event.dest_path)):
            self._paths.put(str(path))

    def _observe(self) -> None:
        if self._observer:
            self._observer.stop()  # type: ignore[attr-defined]
        self._observer = observer = Observer()
        try:
            observer.schedule(self, str(self._catalog.root), recursive=True, event_filter=_EVENTS)
            observer.start()
        except OSError as error:
            logger.warning("Changes in %s will be noticed late (%s).", self._catalog.folder, error)

    def _follow_files(self) -> None:
        paths = set()
        with suppress(Empty):
            paths.add(self._paths.get(timeout=_TICK_SECONDS))
            time.sleep(0.02)  # the other events of the same change arrive meanwhile
            paths.update(self._paths.get_nowait() for _ in range(self._paths.qsize()))
        was_present, self._was_present = self._was_present, self._catalog.is_present()
        if not self._was_present:
            if was_present:
                logger.warning("%s is gone. Nothing is stored until it is back.", self._catalog.folder)
            return
        if not was_present:
            logger.info("%s is back.", self._catalog.folder)
            self._observe()
            self._file_poll.due = self._series_poll.due = 0
        self._catalog.sync_entries({entry for path in paths if (entry := self._entry(Path(path)))})
        self._file_poll.run_if_due()

    def _entry(self, path: Path) -> FolderEntry | None:
        """Return the folder entry that an event's path lies in, if it concerns one."""
        names = self._catalog.file_index
        is_label = path.is_relative_to(names.labels)
        if not (is_label or path.is_relative_to(names.scans)):
            return None
        parts = path.relative_to(names.labels if is_label else names.scans).parts
        if any(is_hidden(part, may_be_slice=not is_label) for part in parts):
            return None
        if len(parts) < (2 if is_label else 1):  # a whole folder of scans or labels has changed
            self._file_poll.due = 0
            return None
        return (parts[0], parts[1]) if is_label else (SCANS, parts[0])

    def _follow_series(self) -> None:
        start = time.monotonic()
        self._series_poll.run_if_due()
        self._has_searched.set()
        self._catalog.search_changed_series()
        time.sleep(min(_TICK_SECONDS + 4 * (time.monotonic() - start), 5))


def _repeat(step: Callable[[], None]) -> None:
    while True:
        try:
            step()
        except Exception as error:  # such as a drive that drops in mid-read, which must not end the watch
            logger.warning("The studies folder could not be read (%r). It is tried again.", error)
            time.sleep(5)
