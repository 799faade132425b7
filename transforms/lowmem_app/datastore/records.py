"""Read and write `datastore_v2.json` in MONAI Label's format. Only valid JSON is written, and damage is mended.

Writing a large file anew would take longer than all the rest of a Submit, so its changes go to a journal first.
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
from lowmem.volumes.names import scan_name
from lowmem_app.utils.params import as_strict_json

logger = logging.getLogger(__name__)

# A scan's record has its `image` and its `labels` by tag, each with `ext` and `info`. It is replaced, never changed.
Record = dict[str, Any]
Changes = Mapping[str, Record | None]  # the new records by id, where None removes one

_JOURNAL = ".datastore_v2.journal"
_JOURNAL_FROM_BYTES = 2**19
_PROPERTIES = {"name": "new-dataset", "description": "New Dataset", "images_dir": ".", "labels_dir": "labels"}
_JSON: TypeAdapter[Any] = TypeAdapter(Any)  # MONAI Label's parser, which is stricter than Python's
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*"'


class Records:
    """The records are held in memory: `objects` by scan id, and the data set's name and folders in `properties`."""

    def __init__(self, folder: Path) -> None:
        self.path, self._journal = folder / RECORDS, folder / _JOURNAL
        self.properties: dict[str, str] = dict(_PROPERTIES)
        self.objects: dict[str, Record] = {}
        self._lines: dict[str, bytes] = {}  # each record as JSON, so that a change encodes only itself
        self._signature = ""
        self._size, self._checksum = 0, b""  # a journal starts with the checksum of the file that it extends
        self._is_damaged = False

    def has_changed(self) -> bool:
        """Tell whether another process has written the file or the journal."""
        return self._signature != file_signature(self.path, self._journal)

    def is_behind(self) -> bool:
        """Tell whether the file lacks changes or is damaged, which matters to programs that do not read the journal."""
        return self._is_damaged or self._journal.exists()

    def reload(self) -> set[str]:
        """Read the file and the journal again, and return the ids whose records have changed."""
        signature = file_signature(self.path, self._journal)
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            self._signature, self._size, self._is_damaged = signature, 0, False
            return set()
        try:
            properties, changes = self._changes_in(_JSON.validate_json(content))
            self._is_damaged = False
        except ValueError as error:
            properties, changes = self._changes_in(_salvaged(content.decode(errors="replace"), self.objects))
            self._is_damaged = True
            reason = " ".join(str(error).split())[:200]
            logger.warning("%s is damaged (%s). What can be read of it is used.", self.path, reason)
        self._size, self._checksum = len(content), _checksum(content)
        changes |= self._read_journal()
        self.properties, self._signature = properties, signature
        self.remember(changes)
        return set(changes)

    def remember(self, changes: Changes) -> None:
        """Apply changes in memory, without writing them."""
        for name, record in changes.items():
            if record is None:
                self.objects.pop(name, None)
                self._lines.pop(name, None)
            else:
                self.objects[name], self._lines[name] = record, _line(name, record)

    def as_json(self, changes: Changes | None = None) -> bytes:
        """Return the file's content as it would be with these changes."""
        changed = {name: _line(name, record) if record else b"" for name, record in (changes or {}).items()}
        objects = b",\n".join(filter(None, (self._lines | changed).values()))
        return b'%b, "objects": {\n%b\n}}\n' % (json.dumps(self.properties).encode()[:-1], objects)

    @contextmanager
    def saving(self, changes: Changes) -> Iterator[None]:
        """Write changes to the disk before the block starts. They count only if it ends without an error."""
        is_large = self._size > _JOURNAL_FROM_BYTES and not self._is_damaged
        with self._appending_to_journal(changes) if is_large else self._replacing_file(changes):
            yield
        self.remember(changes)
        self._signature = file_signature(self.path, self._journal)

    def save(self, changes: Changes) -> None:
        with self.saving(changes):
            pass

    def write(self) -> None:
        """Write the whole file, which takes in the journal."""
        with self._replacing_file({}):
            pass
        self._signature = file_signature(self.path, self._journal)

    @contextmanager
    def _replacing_file(self, changes: Changes) -> Iterator[None]:
        if self._is_damaged:
            copy = keep_copy(self.path, self.path.parent / BACKUPS / self.path.stem, ".json")
            logger.warning("The damaged %s is kept as %s", RECORDS, copy)
        content = self.as_json(changes)
        with atomic_write(self.path) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # a network drive may report only now that it is full
            yield
        self._size, self._checksum, self._is_damaged = len(content), _checksum(content), False
        self._journal.unlink(missing_ok=True)

    @contextmanager
    def _appending_to_journal(self, changes: Changes) -> Iterator[None]:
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

    def _read_journal(self) -> dict[str, Record | None]:
        """Return the journal's changes. There are none if another program has written the file since."""
        changes: dict[str, Record | None] = {}
        with suppress(FileNotFoundError):
            checksum, *entries = self._journal.read_bytes().split(b"\n")
            for entry in entries if checksum == self._checksum or self._is_damaged else []:
                with suppress(ValueError, AttributeError):
                    changes |= {name: _checked(new) if new else new for name, new in _JSON.validate_json(entry).items()}
        return changes

    def _changes_in(self, stored: Any) -> tuple[dict[str, str], dict[str, Record | None]]:
        """Return the properties in a parsed file, and the changes that lead from the records in memory to its own."""
        if not (isinstance(stored, dict) and isinstance(objects := stored.get("objects", {}), dict)):
            raise ValueError("it holds no records")
        properties = LocalDatastoreModel.model_validate(stored | {"objects": {}}).model_dump(include=set(_PROPERTIES))
        changed = {name: _checked(record) for name, record in objects.items() if record != self.objects.get(name, 0)}
        return properties, {**dict.fromkeys(self.objects.keys() - objects.keys()), **changed}


def _line(name: str, record: Record) -> bytes:
    """Encode one record in ASCII, since MONAI Label reads the file in the locale's encoding."""
    return json.dumps({name: record}, allow_nan=False, default=str)[1:-1].encode()


def _checksum(content: bytes) -> bytes:
    return b"%016x%08x" % (len(content), zlib.crc32(content))


def _checked(record: Any) -> Record:
    """Return a record with its defaults filled in. Raise a ValueError if it is none, or holds NaN or infinity."""
    json.dumps(record, allow_nan=False)
    return ImageLabelModel.model_validate(record).model_dump()


def _salvaged(text: str, known: Mapping[str, Record]) -> dict[str, Any]:
    """Recover each record that is still whole from a damaged file, and take the others from those `known`."""
    decoder, objects, properties = json.JSONDecoder(), dict(known), dict(_PROPERTIES)
    for match in re.finditer(rf'"({"|".join(properties)})"\s*:\s*({_JSON_STRING})', text.partition('"objects"')[0]):
        with suppress(ValueError):
            properties[match[1]] = as_strict_json(json.loads(match[2]))
    end = 0
    for match in re.finditer(rf'({_JSON_STRING})\s*:\s*(?=\{{\s*"(?:image|labels)"\s*:\s*\{{)', text):
        if match.start() >= end:
            with suppress(ValueError, RecursionError):
                record, stop = decoder.raw_decode(text, match.end())
                name = json.loads(match[1])
                name = name if name == as_strict_json(name) else as_strict_json(scan_name(name))
                objects[name], end = _checked(as_strict_json(record)), stop
    return properties | {"objects": objects}
