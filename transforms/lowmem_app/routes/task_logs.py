"""Keep what a subprocess has said of its scans. MONAI Label keeps only the last 20 lines of its output."""

import re
from collections import deque

from lowmem.utils.progress import Progress

_OVER_SCANS = ("Scans", "Scoring")  # Any other loop runs within one of these.
_SKIP = re.compile(r"\(lowmem_app\.tasks\.batch:\d+\) - Skipping (.+?): (.*)")


class TaskLog(deque[str]):
    """This takes the place of a task's `details`, to which MONAI Label appends each line."""

    def __init__(self, maxlen: int) -> None:
        super().__init__(maxlen=maxlen)
        self.skipped: dict[str, str] = {}  # the reasons, by scan
        self._over_scans: Progress | None = None
        self._latest: Progress | None = None

    def append(self, line: str) -> None:
        super().append(line)
        self._latest = Progress.from_line(line)
        if self._latest and self._latest.what in _OVER_SCANS:
            self._over_scans, self._latest = self._latest, None
        elif skip := _SKIP.search(line):
            self.skipped[skip[1]] = skip[2]

    def steps(self) -> list[Progress]:
        """Return the progress over the scans, and that of an inner loop if the last line tells of one."""
        return list(filter(None, [self._over_scans, self._latest]))
