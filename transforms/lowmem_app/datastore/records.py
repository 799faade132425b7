"""`datastore_v2.json`, in MONAI Label's format. Only what reads back is written, and a damaged file is mended.

Writing a large file anew would take longer than all the rest of a Submit. So its changes go to a journal first.
The caller holds the studies folder's lock.
"""

import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monailabel.datastore.local import ImageLabelModel, LocalDatastoreModel
from pydantic import TypeAdapter

from lowmem.cache.keys import file_signature
from lowmem.data.submissions import RECORDS
from lowmem.utils.atomic import atomic_write, explaining_full_disk
from lowmem.utils.backups import BACKUPS, keep_copy
from lowmem.volumes.files import scan_name
from lowmem_app.utils.params import as_strict_json

logger = logging.getLogger(__name__)

Record = dict[str, Any]  # of a scan: its `image` and its `labels` by tag, each with `ext` and `info`. Never changed.
Changes = Mapping[str, Record | None]  # by id. None removes a record.

JOURNAL = ".datastore_v2.journal"
_JOURNAL_FROM_BYTES = 2**19
_HEAD = {"name": "new-dataset", "description": "New Dataset", "images_dir": ".", "labels_dir": "labels"}
_JSON: TypeAdapter[Any] = TypeAdapter(Any)  # MONAI Label's parser, which is stricter than Python's
_TEXT = r'"(?:[^"\\\n]|\\.)*"'


class Records:
    def __init__(self, folder: Path) -> None:
        self.path, self._journal = folder / RECORDS, folder / JOURNAL
        self.head: dict[str, str] = dict(_HEAD)
        self.objects: dict[str, Record] = {}
        self._lines: dict[str, bytes] = {}  # each record as JSON, so that a change encodes only itself
        self._signature = ""
        self._size, self._checksum = 0, b""  # of the file. A journal starts with the checksum of the one it extends.
        self._is_damaged = False

    def has_changed(self) -> bool:
        """By another process."""
        return self._signature != file_signature(self.path, self._journal)

    def is_behind(self) -> bool:
        """Whether `write` is due, for the programs that read the file alone."""
        return self._is_damaged or self._journal.exists()

    def reload(self) -> set[str]:
        """Return the ids whose records have changed."""
        signature = file_signature(self.path, self._journal)
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            self._signature, self._size, self._is_damaged = signature, 0, False
            return set()
        try:
            head, changes = self._changes_in(_JSON.validate_json(content))
            self._is_damaged = False
        except ValueError as error:
            head, changes = self._changes_in(_salvaged(content.decode(errors="replace"), self.objects))
            self._is_damaged = True
            logger.warning(
                "%s is damaged (%s). What can be read of it is used.", self.path, " ".join(str(error).split())[:200]
            )
        self._size, self._checksum = len(content), _checksum(content)
        changes |= self._journalled()
        self.head, self._signature = head, signature
        self.remember(changes)
        return set(changes)

    def remember(self, changes: Changes) -> None:
        """Without writing them."""
        for name, record in changes.items():
            if record is None:
                self.objects.pop(name, None)
                self._lines.pop(name, None)
            else:
                self.objects[name], self._lines[name] = record, _line(name, record)

    def text(self, changes: Changes | None = None) -> bytes:
        lines = self._lines | {name: _line(name, record) for name, record in (changes or {}).items() if record}
        for name in (name for name, record in (changes or {}).items() if record is None):
            lines.pop(name, None)
        return b'%b, "objects": {\n%b\n}}\n' % (json.dumps(self.head).encode()[:-1], b",\n".join(lines.values()))

    @contextmanager
    def saving(self, changes: Changes) -> Iterator[None]:
        """They are on the disk before the block starts, and count only if it ends without an error."""
        is_large = self._size > _JOURNAL_FROM_BYTES and not self._is_damaged
        with self._appending(changes) if is_large else self._replacing(changes):
            yield
        self.remember(changes)
        self._signature = file_signature(self.path, self._journal)

    def write(self) -> None:
        with self._replacing({}):
            pass
        self._signature = file_signature(self.path, self._journal)

    @contextmanager
    def _replacing(self, changes: Changes) -> Iterator[None]:
        if self._is_damaged:
            copy = keep_copy(self.path, self.path.parent / BACKUPS / self.path.stem, ".json")
            logger.warning("The damaged %s is kept as %s", RECORDS, copy)
        content = self.text(changes)
        with atomic_write(self.path) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # a network drive may report only now that it is full
            yield
        self._size, self._checksum, self._is_damaged = len(content), _checksum(content), False
        self._journal.unlink(missing_ok=True)

    @contextmanager
    def _appending(self, changes: Changes) -> Iterator[None]:
        with explaining_full_disk(self.path), self._journal.open("a+b", buffering=0) as file:
            file.seek(0)
            if file.read(len(self._checksum)) != self._checksum:
                file.truncate(0)
            length = file.seek(0, os.SEEK_END)
            # The newline comes first, to end a line that a crash has cut short.
            entry = memoryview(self._checksum * (length == 0) + b"\n" + json.dumps(changes, default=str).encode())
            try:
                while entry:
                    entry = entry[file.write(entry) :]
                os.fsync(file.fileno())
                yield
            except BaseException:
                file.truncate(length)
                raise

    def _journalled(self) -> dict[str, Record | None]:
        """Nothing, if another program has written the file since."""
        changes: dict[str, Record | None] = {}
        with suppress(FileNotFoundError):
            checksum, *entries = self._journal.read_bytes().split(b"\n")
            for entry in entries if checksum == self._checksum or self._is_damaged else []:
                with suppress(ValueError, AttributeError):
                    changes |= {name: each and _checked(each) for name, each in _JSON.validate_json(entry).items()}
        return changes

    def _changes_in(self, stored: Any) -> tuple[dict[str, str], dict[str, Record | None]]:
        if not (isinstance(stored, dict) and isinstance(objects := stored.get("objects", {}), dict)):
            raise ValueError("it holds no records")
        head = LocalDatastoreModel.model_validate(stored | {"objects": {}}).model_dump(include=set(_HEAD))
        changed = {name: _checked(record) for name, record in objects.items() if record != self.objects.get(name, 0)}
        return head, {**dict.fromkeys(self.objects.keys() - objects.keys()), **changed}


def _line(name: str, record: Record) -> bytes:
    """In ASCII, since MONAI Label reads the file in the locale's encoding."""
    return json.dumps({name: record}, allow_nan=False, default=str)[1:-1].encode()


def _checksum(content: bytes) -> bytes:
    return b"%016x%08x" % (len(content), zlib.crc32(content))


def _checked(record: Any) -> Record:
    """Raises a ValueError for what is no record, or holds NaN or infinity."""
    json.dumps(record, allow_nan=False)
    return ImageLabelModel.model_validate(record).model_dump()


def _salvaged(text: str, known: Mapping[str, Record]) -> dict[str, Any]:
    """Each record that is still whole, over those that are `known`."""
    decoder, objects, head = json.JSONDecoder(), dict(known), dict(_HEAD)
    for match in re.finditer(rf'"({"|".join(_HEAD)})"\s*:\s*({_TEXT})', text.partition('"objects"')[0]):
        with suppress(ValueError):
            head[match[1]] = as_strict_json(json.loads(match[2]))
    end = 0
    for match in re.finditer(rf'({_TEXT})\s*:\s*(?=\{{\s*"(?:image|labels)"\s*:\s*\{{)', text):
        if match.start() >= end:
            with suppress(ValueError, RecursionError):
                record, stop = decoder.raw_decode(text, match.end())
                name = json.loads(match[1])
                name = name if name == as_strict_json(name) else as_strict_json(scan_name(name))
                objects[name], end = _checked(as_strict_json(record)), stop
    return head | {"objects": objects}
