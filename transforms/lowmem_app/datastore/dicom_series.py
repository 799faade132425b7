"""The DICOM series in a studies folder. Finding them means parsing every header, so the result is kept in a file."""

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
from lowmem.volumes.folders import Tree
from lowmem.volumes.labels import listing
from lowmem.volumes.search import find_scans

logger = logging.getLogger(__name__)

INDEX = ".dicom_series.json"
LOOSE = ""  # in place of a folder's name: the files that lie directly in the studies folder
_FORMAT = f"1 {version('radiology-lowmem')}"  # another version may find other series
_SETTLED_SECONDS = 2.0
_DAMAGED = "damaged"  # the title of a folder in which no slice can be read


@dataclass(frozen=True)
class Search:
    """What one folder holds."""

    signature: str
    scans: list[list[str]]  # a name, a path within the studies folder, and a title, which outlasts both
    left_out: list[str]


class SeriesIndex:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._searches: dict[str, Search] = {}
        self._paths: dict[str, dict[Path, str]] = {}  # by scan name: the paths, and the folders that they are in
        self._names: dict[str, dict[str, str]] = {}  # by title and folder
        self._titles: dict[Path, str] = {}

    def paths(self, name: str) -> list[Path]:
        """The one whose folder has been known longest comes first."""
        paths = self._paths.get(name, {})
        order = list(self._searches) if len(paths) > 1 else list(paths.values())
        return sorted(paths, key=lambda path: (order.index(paths[path]), path))

    def title(self, path: Path) -> str:
        """Empty for what is no series, or cannot be read."""
        return self._titles.get(path, "")

    def names(self, title: str) -> list[str]:
        """Each folder is searched by itself, so a series that is spread over several passes for short ones."""
        return sorted(self._names.get(title, {}).values())

    def folders(self) -> list[str]:
        return list(self._searches)

    def folder_of(self, name: str, path: Path) -> str | None:
        """None for what is no series."""
        return self._paths.get(name, {}).get(path)

    def signature(self, folder: str) -> str:
        return known.signature if (known := self._searches.get(folder)) else ""

    def search(self, folder: str, entries: Collection[str], waits: bool) -> Search | None:
        """Of the `entries` that make up `folder`. If it `waits`, None while their files are still being written."""
        paths = [self.folder / each for each in sorted(entries)]
        files = list(_statuses(Tree.of(self.folder, paths)))
        signature = digest(str([status[:3] for status in files])) if files else ""
        if (known := self._searches.get(folder)) and known.signature == signature:
            return known
        if waits and any(abs(time.time() - status[3]) < _SETTLED_SECONDS for status in files):
            return None
        if not files:
            return Search("", [], [])
        try:
            findings = find_scans(self.folder, paths)
        except (LowmemError, OSError) as error:
            return Search("unreadable", [], [f"{self.folder / folder} is left out. {error}"])
        series = (scan for scan in findings.scans if scan.title)
        # The label of a name with a leading dot would be a hidden file.
        scans = [[each.name.lstrip("."), each.path.relative_to(self.folder).as_posix(), each.title] for each in series]
        return Search(signature, scans, findings.left_out)

    def warnings(self, title: str) -> list[str]:
        names = self.names(title)
        advice = "If they are parts of it, and no copies, each gives a short mask: move their folders into one folder."
        return [f"The scans {listing(names)} are of one DICOM series. {advice}"] if len(names) > 1 else []

    def renamings(self, searches: dict[str, Search]) -> dict[str, tuple[str, str]]:
        """The new name and the title, by the old name. A series has its folder's name only while it is alone there."""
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

    def update(self, searches: dict[str, Search]) -> set[str]:
        """Return the names of the scans that this concerns."""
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
        """As `update`. The file only saves time, so one that cannot be read is passed over."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads((self.folder / INDEX).read_bytes())
            if stored["format"] == _FORMAT and stored["studies"] == str(self.folder):
                return self.update({folder: Search(**each) for folder, each in stored["folders"].items()})
        return set()

    def save(self) -> None:
        folders = {folder: asdict(search) for folder, search in self._searches.items()}
        try:
            write_json(self.folder / INDEX, {"format": _FORMAT, "studies": str(self.folder), "folders": folders})
        except OSError as error:
            logger.warning("The next start has to search for DICOM series again. %s", error)


def _names_by_title(search: Search | None) -> dict[str, str]:
    """Of the series whose titles are their own."""
    scans = search.scans if search else []
    counts = Counter(title for *_, title in scans)
    return {title: name for name, _, title in scans if counts[title] == 1}


def _statuses(tree: Tree) -> Iterator[tuple[str, int, int, float]]:
    """Of each file: its path, size and time of writing, and when it last changed in any way."""
    for path in itertools.chain(tree.volumes, tree.closed, *tree.others.values()):
        with suppress(OSError):
            status = path.stat()
            yield str(path), status.st_size, status.st_mtime_ns, max(status.st_mtime, status.st_ctime)
