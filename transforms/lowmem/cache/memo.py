"""Arrays that were computed from an entry, kept in its folder. Losing one costs only time."""

import io
import shutil
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from isal import igzip

from lowmem.cache.entry import Entry
from lowmem.cache.keys import digest
from lowmem.utils.disk import require_disk


class Memo:
    """Holds one `version` of its `topic`: the arrays of any other are deleted once one of this is kept."""

    def __init__(self, entry: Entry, topic: str, version: str = "") -> None:
        self._prefix = f"memo-{digest(topic)[:16]}-"
        self._folder = entry.folder / f"{self._prefix}{digest(version)[:16]}"

    def recall(self, question: str) -> np.ndarray | None:
        """None if it is missing, half written or damaged, which gzip's checksum shows."""
        try:
            return np.load(io.BytesIO(igzip.decompress((self._folder / digest(question)).read_bytes())))
        except Exception:  # each layer has errors of its own
            return None

    def keep(self, question: str, array: np.ndarray) -> None:
        np.save(buffer := io.BytesIO(), array)
        packed = igzip.compress(buffer.getbuffer(), compresslevel=1)
        with suppress(OSError):  # a full disk, or a cache that was cleared meanwhile
            if not self._folder.is_dir():
                for other in self._folder.parent.glob(f"{self._prefix}*"):
                    shutil.rmtree(other, ignore_errors=True)
                self._folder.mkdir(exist_ok=True)
            require_disk(self._folder, len(packed), "keeping a result")
            (self._folder / digest(question)).write_bytes(packed)

    def remember(self, question: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if (array := self.recall(question)) is None:
            self.keep(question, array := compute())
        return array
