"""Which entries are in use. A job lists its own in one file, which counts for as long as its process lives."""

import uuid
from contextlib import suppress
from pathlib import Path

from lowmem.utils.process_ids import is_abandoned, this_process


class Lease:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{this_process()}.{uuid.uuid4().hex[:8]}"

    def add(self, name: str) -> None:
        """Call this under the entry's lock, which whoever deletes it holds too."""
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a") as file:
            file.write(f"{name}\n")

    def end(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        except PermissionError:  # on Windows, while another process reads it
            self._path.write_text("")


def names_in_use(folder: Path) -> set[str]:
    """Also deletes the leases of killed processes."""
    names: set[str] = set()
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):
            if is_abandoned(path, path.stem):
                with suppress(PermissionError):
                    path.unlink()
            else:
                names.update(path.read_text(errors="replace").split())
    return names
