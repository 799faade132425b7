"""Index the DICOM series of a studies folder. Finding them means parsing every header, so the index is stored."""

import itertools
import json
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from lowmem import LowmemError
from lowmem.cache.keys import digest
from lowmem.utils.atomic import write_json
from lowmem.utils.text import list_text
from lowmem.volumes.folders import Tree
from lowmem.volumes.search import find_scans

logger = logging.getLogger(__name__)

_INDEX_FILE = ".dicom_series.json"
LOOSE = ""  # stands for the files that lie directly in the studies folder wherever a folder's name is expected
_FORMAT = f"1 {version('radiology-lowmem')}"  # another version may find other series
_QUIET_SECONDS = 2.0  # a folder with a more recent change may still be being copied
_DAMAGED = "damaged"  # the title of a folder in which no slice can be read


@dataclass(frozen=True)
class SearchResult:
    """A search has found these series in one top-level folder, whose files had this signature."""

    signature: str
    scans: list[list[str]]  # each has a name, a path within the studies folder, and a title, which outlasts both
    left_out: list[str]  # warnings


class SeriesIndex:
    """This index holds the latest search of each top-level folder. A series is identified by its title."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._searches: dict[str, SearchResult] = {}
        self._paths: dict[str, dict[Path, str]] = {}  # by scan name: the paths, and the folders that they are in
        self._names: dict[str, dict[str, str]] = {}  # by title and folder
        self._titles: dict[Path, str] = {}

    def paths(self, name: str) -> list[Path]:
        """Return the series that have this scan name. The one whose folder has been known longest comes first."""
        paths = self._paths.get(name, {})
        order = list(self._searches) if len(paths) > 1 else list(paths.values())
        return sorted(paths, key=lambda path: (order.index(paths[path]), path))

    def title(self, path: Path) -> str:
        """Return the title of the series at `path`, or "" if that is no series or cannot be read."""
        return self._titles.get(path, "")

    def names(self, title: str) -> list[str]:
        """Return the scan names of a series. Folders are searched one by one, so a series spread over two has two."""
        return sorted(self._names.get(title, {}).values())

    def folders(self) -> list[str]:
        return list(self._searches)

    def left_out(self) -> list[str]:
        return [line for search in self._searches.copy().values() for line in search.left_out]

    def folder_of(self, name: str, path: Path) -> str | None:
        """Return the top-level folder in which a series was found, or None if `path` is no series."""
        return self._paths.get(name, {}).get(path)

    def signature(self, folder: str) -> str:
        return known.signature if (known := self._searches.get(folder)) else ""

    def search(self, folder: str, entries: Collection[str], defer: bool) -> SearchResult | None:
        """Search the `entries` that make up `folder`. With `defer`, return None while they are still being written."""
        paths = [self.folder / each for each in sorted(entries)]
        files = list(_statuses(Tree.of(self.folder, paths)))
        signature = digest(str([(path, size, written) for path, size, written, _ in files])) if files else ""
        if (known := self._searches.get(folder)) and known.signature == signature:
            return known
        if defer and any(abs(time.time() - changed) < _QUIET_SECONDS for *_, changed in files):
            return None
        if not files:
            return SearchResult("", [], [])
        try:
            findings = find_scans(self.folder, paths)
        except (LowmemError, OSError) as error:
            return SearchResult("unreadable", [], [f"{self.folder / folder} is left out. {error}"])
        series = (scan for scan in findings.scans if scan.title)
        # The label of a name with a leading dot would be a hidden file.
        scans = [[each.name.lstrip("."), each.path.relative_to(self.folder).as_posix(), each.title] for each in series]
        return SearchResult(signature, scans, findings.left_out)

    def warnings(self, title: str) -> list[str]:
        names = self.names(title)
        advice = "If they are parts of it, and no copies, each gives a short mask: move their folders into one folder."
        return [f"The scans {list_text(names)} are of one DICOM series. {advice}"] if len(names) > 1 else []

    def renamings(self, searches: dict[str, SearchResult]) -> dict[str, tuple[str, str]]:
        """Map old names to the new name and the title. A series has its folder's name only while it is alone there."""
        after = {folder: _names_by_title(search) for folder, search in searches.items()}
        counts = Counter(title for names in after.values() for title in names)

        def has_left(folder: str, title: str) -> bool:
            return title not in after[folder] if folder in after else not (self.folder / folder).exists()

        renamed = {}
        for folder, names in after.items():
            before = _names_by_title(self._searches.get(folder))
            for title, name in names.items():
                old, elsewhere = before.get(title), self._names.get(title, {})
                if not old and len(elsewhere) == counts[title] == 1 and has_left(next(iter(elsewhere)), title):
                    (old,) = elsewhere.values()
                if old and old != name:
                    renamed[old] = name, title
        return renamed

    def update(self, searches: dict[str, SearchResult]) -> set[str]:
        """Take in the searches of some folders, and return the names of the scans that have changed."""
        names = set()
        for folder, search in searches.items():
            if search != (old := self._searches.get(folder)):
                for name, path, title in old.scans if old else []:
                    self._paths.get(name, {}).pop(self.folder / path, None)
                    self._names.get(title, {}).pop(folder, None)
                    self._titles.pop(self.folder / path, None)
                for name, path, title in search.scans:
                    self._paths.setdefault(name, {})[self.folder / path] = folder
                    if title != _DAMAGED:
                        self._names.setdefault(title, {})[folder] = name
                        self._titles[self.folder / path] = title
                names |= {name for each in (old, search) if each for name, *_ in each.scans}
                self._searches[folder] = search
            if not search.signature:
                del self._searches[folder]
        return names

    def load(self) -> set[str]:
        """Update from the stored index and return the changed names. It only saves time, so damage is ignored."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads((self.folder / _INDEX_FILE).read_bytes())
            if stored["format"] == _FORMAT and stored["studies"] == str(self.folder):
                return self.update({folder: SearchResult(**each) for folder, each in stored["folders"].items()})
        return set()

    def save(self) -> None:
        folders = {folder: asdict(search) for folder, search in self._searches.items()}
        try:
            write_json(self.folder / _INDEX_FILE, {"format": _FORMAT, "studies": str(self.folder), "folders": folders})
        except OSError as error:
            logger.warning("The next start has to search for DICOM series again. %s", error)


def _names_by_title(search: SearchResult | None) -> dict[str, str]:
    """Map titles to scan names, leaving out the titles that several series share."""
    scans = search.scans if search else []
    counts = Counter(title for *_, title in scans)
    return {title: name for name, _, title in scans if counts[title] == 1}


def _statuses(tree: Tree) -> Iterator[tuple[str, int, int, float]]:
    """Yield each file's path, size, time of writing in nanoseconds, and time of its last change in seconds."""
    for path in itertools.chain(tree.volumes, tree.closed, *tree.others.values()):
        with suppress(OSError):
            status = path.stat()
            yield str(path), status.st_size, status.st_mtime_ns, max(status.st_mtime, status.st_ctime)
