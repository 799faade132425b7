"""What a MONAI Label studies folder records of its labels: which file is current, and what its values are called."""

import functools
import json
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from lowmem.atomic import write_json
from lowmem.cache.keys import KEY_LENGTH, file_signature
from lowmem.errors import LowmemError

RECORDS = "datastore_v2.json"
CHECKSUM = "sha256"  # the key in a label's `info` that ties its names to the file that they came with
NAMES = ".segment_names"
FORMAT = 1


def store_names(studies: Path, checksum: str, names: Mapping[int, str]) -> None:
    """By the label's content. MONAI Label drops a record as soon as its scan or its label is moved or renamed."""
    write_json(studies / NAMES / f"{checksum[:KEY_LENGTH]}.json", {"format": FORMAT, "names": names})


def stored_names(studies: Path, checksum: str) -> dict[int, str] | None:
    """None for a file that was never submitted."""
    path = studies / NAMES / f"{checksum[:KEY_LENGTH]}.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise LowmemError(f"{path} is in format {stored['format']}, from a newer radiology_lowmem. Please upgrade.")
        return {int(value): str(name) for value, name in stored["names"].items()}
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LowmemError(
            f"{path}, which names a label's segments, is damaged ({error!r}). Submit it again."
        ) from error


def submitted_names(info: Mapping[str, Any]) -> dict[int, str]:
    """What a label's `info` says of its values.

    Slicer numbers segments by their position in `label_info`. Its `idx` also counts segments that it left out.
    A stored prediction has the names of Run's reply.
    """
    segments, reply = info.get("label_info"), info.get("params")
    if isinstance(segments, list) and segments:
        names = (segment.get("name", "") if isinstance(segment, Mapping) else segment for segment in segments)
        return dict(enumerate(map(str, names), start=1))
    if isinstance(reply, Mapping) and isinstance(predicted := reply.get("label_names"), Mapping):
        return {value: name for name, value in predicted.items() if isinstance(value, int)}
    return {}


def final_record(studies: Path, name: str) -> dict[str, Any]:
    """The `ext` and the `info` of a scan's label, or nothing. A Submit that is under way is waited for."""
    path = studies / RECORDS
    if not path.is_file():
        return {}
    with ExitStack() as stack:
        with suppress(OSError):  # a folder that cannot be written has no server
            stack.enter_context(FileLock(studies / ".lock"))
        return _final_records(path, file_signature(path)).get(name, {})


@functools.lru_cache(maxsize=1)
def _final_records(path: Path, signature: str) -> dict[str, dict[str, Any]]:
    try:
        return {
            name: each.get("labels", {}).get("final", {})
            for name, each in json.loads(path.read_bytes())["objects"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LowmemError(f"{path}, which names the submitted segments, is damaged ({error}).") from error
