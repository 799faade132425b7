"""Read what a MONAI Label studies folder records of each label: which file is current, and what its values are called.

Slicer lists its segments in `label_info`, and gives their voxels the values 1, 2, 3... in that order. Its `idx` also
counts the segments that it leaves out, so it rises and may have gaps, but it is not the value. Any other `idx` comes
from a script, which can only mean the value by it.
"""

import functools
import json
from collections.abc import Mapping, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from lowmem.cache.keys import KEY_LENGTH, file_signature
from lowmem.errors import LowmemError
from lowmem.utils.atomic import write_json
from lowmem.volumes.labels import is_anatomy, value_list_text
from lowmem.volumes.names import scan_name

RECORDS = "datastore_v2.json"
CHECKSUM = "sha256"  # the key in a label's `info` that ties its names to the file that they came with
NAMES = ".segment_names"  # the folder that keeps each Submit's names, by the checksum of its file
FORMAT = 1


@dataclass(frozen=True)
class Submission:
    """A submission holds the segment names that came with a label, by voxel value."""

    names: Mapping[int, str]
    by_idx: Mapping[int, str] | None  # empty if its `idx` cannot be values; None if it was stored without them

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "Submission":
        return cls(submitted_names(info), _by_idx(info))

    def names_of(self, values: Set[int], path: Path) -> Mapping[int, str]:
        """Return the names for a file with these `values`, which may show that its sender numbered them otherwise."""
        if not self.by_idx or values <= self.names.keys():
            return self.names
        if list(self.names) == list(range(1, len(self.names) + 1)):  # they were numbered by position
            return self.by_idx if values <= self.by_idx.keys() else self.names
        if max(values) <= len(self.names):
            raise LowmemError(
                f"{path} holds the value {min(values - self.names.keys())}, which is no idx of its Submit "
                f"({value_list_text(self.names)}). Submit it again, with each idx equal to its segment's voxel value."
            )
        return self.names


def submitted_names(info: Mapping[str, Any]) -> dict[int, str]:
    """Return the name of each value, as a label's `info` gives it. A stored prediction has the names of Run's reply."""
    if by_position := names_by_position(info):
        return by_position if _may_be_from_slicer(info) else _by_idx(info) or by_position
    reply = info.get("params")
    if isinstance(reply, Mapping) and isinstance(predicted := reply.get("label_names"), Mapping):
        return {value: name for name, value in predicted.items() if isinstance(value, int)}
    return {}


def names_by_position(info: Mapping[str, Any]) -> dict[int, str]:
    return {value: str(segment.get("name", "")) for value, segment in enumerate(_segments(info), start=1)}


def idx_warnings(info: Mapping[str, Any]) -> list[str]:
    """Tell the sender of a `label_info` that is not numbered as Slicer's how it is read."""
    if _may_be_from_slicer(info) or not any("idx" in segment for segment in _segments(info)):
        return []
    if by_idx := _by_idx(info):
        return [f"The idx in label_info are not in Slicer's order, so they count as values: {value_list_text(by_idx)}."]
    return [
        "The idx in label_info are not distinct numbers from 1, so the values follow the order of the list: "
        f"{value_list_text(names_by_position(info))}."
    ]


def _segments(info: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    listed = segments if isinstance(segments := info.get("label_info"), list) else []
    return [segment if isinstance(segment, Mapping) else {"name": segment} for segment in listed]


def _indices(info: Mapping[str, Any]) -> list[int]:
    """Return the segments' `idx`, or an empty list unless each has a whole number of its own."""
    try:
        indices = [int(segment["idx"]) for segment in _segments(info)]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []
    return indices if len(set(indices)) == len(indices) and min(indices, default=0) >= 0 else []


def _may_be_from_slicer(info: Mapping[str, Any]) -> bool:
    return bool(indices := _indices(info)) and indices == sorted(indices) and indices[0] > 0


def _by_idx(info: Mapping[str, Any]) -> dict[int, str]:
    names = dict(zip(_indices(info), names_by_position(info).values(), strict=False))
    return {} if is_anatomy(names.pop(0, "background")) else names


def store_submit(studies: Path, checksum: str, info: Mapping[str, Any]) -> None:
    """Store a Submit's names by the label's checksum. MONAI Label drops its record once a file is moved or renamed."""
    content = {"format": FORMAT, "names": submitted_names(info), "idx": _by_idx(info)}
    write_json(_names_path(studies, checksum), content)


def store_names(studies: Path, checksum: str, names: Mapping[int, str]) -> None:
    """Store names as `store_submit` does, but without `idx`, as copies of the earliest app do."""
    write_json(_names_path(studies, checksum), {"format": FORMAT, "names": names})


def stored_submission(studies: Path, checksum: str) -> Submission | None:
    """Return the names that are stored for the label with this checksum, or None if it was never submitted."""

    def by_value(names: Mapping[str, Any]) -> dict[int, str]:
        return {int(value): str(name) for value, name in names.items()}

    path = _names_path(studies, checksum)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise LowmemError(f"{path} is in format {stored['format']}, from a newer radiology_lowmem. Please upgrade.")
        return Submission(by_value(stored["names"]), by_value(stored["idx"]) if "idx" in stored else None)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        message = f"{path}, which names a label's segments, is damaged ({error!r}). Submit it again."
        raise LowmemError(message) from error


def _names_path(studies: Path, checksum: str) -> Path:
    return studies / NAMES / f"{checksum[:KEY_LENGTH]}.json"


def final_records(studies: Path) -> Mapping[str, dict[str, Any]]:
    """Return each label's `ext` and `info`, by its scan's name. Wait for a Submit that is under way."""
    path = studies / RECORDS
    if not path.is_file():
        return {}
    with ExitStack() as stack:
        with suppress(OSError):  # a folder that cannot be written has no server
            stack.enter_context(FileLock(studies / ".lock"))
        return _final_records(path, file_signature(path))


@functools.lru_cache(maxsize=1)
def _final_records(path: Path, signature: str) -> dict[str, dict[str, Any]]:
    try:
        return {
            scan_name(name): record
            for name, each in json.loads(path.read_bytes())["objects"].items()
            if (record := each.get("labels", {}).get("final"))
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise LowmemError(
            f"{path}, which names the submitted segments, is damaged ({error}). Start the server once, which mends it."
        ) from error
