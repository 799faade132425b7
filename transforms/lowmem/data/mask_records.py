"""Keep what is known of each mask in a file of its own, so that a batch holds none in memory and can be resumed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from lowmem.cache.keys import digest, hash_files
from lowmem.postprocessing.statistics import StructureStatistics
from lowmem.utils.atomic import atomic_write
from lowmem.volumes.files import list_volumes


class ScanRecord(BaseModel):
    """A record has the figures and the warnings of one scan's mask, or else the `error` that it failed with."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1
    scan: str
    patient: str = ""
    error: str = ""
    notes: list[str] = []
    labels: dict[str, int] = {}  # Each name has this value in the mask.
    channels: list[str] = []
    units: list[str] = []  # of each channel, or empty where the file does not say
    structures: list[StructureStatistics] = []
    preview: bytes = b""  # a JPEG
    legend: dict[str, int] = {}  # the classes of the labels in it; empty if an earlier release has painted them there
    mask_sha256: str = ""
    weights_sha256: str = ""  # It is empty if the mask was there already.
    source: str = ""  # a digest of the scan's series UID, or else of its path
    scan_key: str = ""  # the key of its content, as in the cache


def beside(folder: Path, name: str) -> Path | None:
    """Return the path `name` beside the masks' folder, with that folder's name in place of {}.

    The folder itself holds only masks, since scripts read every file in it. There is no such path if the folder is the
    current one or a disk of its own, where patients' data would end up in a place that the user has not chosen.
    """
    folder = folder.resolve()
    if folder == Path.cwd().resolve() or os.path.ismount(folder):
        return None
    is_closed = folder.exists() and not os.access(folder.parent, os.W_OK)
    return None if is_closed else folder.with_name(name.format(folder.name))


def records_folder(masks: Path) -> Path | None:
    return beside(masks, ".{}.records")


def record_path(folder: Path, mask: Path) -> Path:
    return folder / f"{digest(mask.name)}.json"


def mask_sha256(mask: Path) -> str:
    return hash_files(list_volumes(mask) if mask.is_dir() else [mask])


def write_record(path: Path, record: ScanRecord) -> None:
    with atomic_write(path) as file:
        file.write(record.model_dump_json().encode())


def read_record(path: Path) -> ScanRecord | None:
    """Return None for a record that is missing, damaged or of another format. The mask is then measured again."""
    try:
        return ScanRecord.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def recorded_labels(mask: Path) -> dict[str, int]:
    """Return the value of each label in a mask that a batch has written, even if it has been corrected since."""
    folder = records_folder(mask.parent)
    record = read_record(record_path(folder, mask)) if folder else None
    return record.labels if record else {}


def as_text(notes: Iterable[str]) -> list[str]:
    """Drop repeats, and spell out the bytes of file names that are no UTF-8."""
    return [note.encode(errors="backslashreplace").decode() for note in dict.fromkeys(notes)]
