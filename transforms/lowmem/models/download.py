"""Download weights. A download that breaks off goes on from where it stopped, even in a later process."""

import codecs
import http.client
import json
import logging
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowmem.errors import DiskError, LowmemError
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.checksums import record_download, sha256_of
from lowmem.utils.archives import BadZipError, unzip
from lowmem.utils.atomic import explaining_full_disk, write_json
from lowmem.utils.disk import require_disk
from lowmem.utils.progress import counting
from lowmem.utils.units import MIB

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_FAULTS = (OSError, ValueError, http.client.HTTPException)


def download(url: str, path: Path, sha256: str = "") -> None:
    """Save the weights at `url` as `path`, and record their checksum, which must equal any `sha256`."""
    with _explained(url, f"Save that file as {path}, or train the model."), _locked(path):
        if path.exists():
            return
        with _downloaded(url, path) as file:
            try:
                read_checkpoint(file)
            except LowmemError as error:
                raise ValueError("the reply is not a weights file") from error
            if (found := sha256_of(file)) != sha256 and sha256:
                raise ValueError(f"its SHA-256 is {found}, but 'pretrained_sha256' is {sha256}")
            record_download(path, found)
            file.replace(path)


def download_folder(url: str, folder: Path) -> None:
    """Unpack the zip at `url` as `folder`. If the user has saved that zip beside `folder`, it is used and kept."""
    saved = folder.with_name(f"{folder.name}.zip")
    with _explained(url, f"Save that file as {saved}."), _locked(folder):
        if folder.exists():
            return
        if saved.is_file():
            unzip(saved, folder)
            return
        with _downloaded(url, saved) as file:
            try:
                unzip(file, folder)
            except BadZipError as error:
                raise ValueError(str(error).replace(str(file), "the reply").rstrip(".")) from error


@contextmanager
def _explained(url: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except DiskError:
        raise
    except _FAULTS as error:
        raise LowmemError(f"The pretrained weights could not be downloaded from {url} ({error}). {remedy}") from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Let one process at a time fetch `path`. The system releases the lock of a killed process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file := path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another process, which is downloading %s", path)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses this, and there the release deletes the file.
            lock_file.unlink()
        lock.release()


@contextmanager
def _downloaded(url: str, path: Path) -> Iterator[Path]:
    """Yield a hidden file beside `path` with all that `url` holds. It is deleted once the block has judged it."""
    logger.info("Downloading %s to %s", url, path.parent)
    partial = _PartialFile(url, path)
    furthest = partial.size()
    while not partial.is_whole():
        try:
            partial.extend()
        except _FAULTS as error:
            # Another try is made only after one that got further than any before, so the tries come to an end.
            if isinstance(error, DiskError) or partial.size() <= furthest:
                raise
            furthest = partial.size()
            logger.info("The download of %s broke off (%s), and goes on.", path.name, error)
    try:
        yield partial.file
    except ValueError:
        partial.delete()
        raise
    partial.delete()


class _PartialFile:
    """This is the start of a download, with a record of the address, the version and the length of the whole."""

    def __init__(self, url: str, path: Path) -> None:
        self.url, self.name = url, path.name
        self.file = path.with_name(f".{path.name}.download")
        self._record = path.with_name(f".{path.name}.download.json")
        self._version, self._length = "", 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_bytes())
            if record["url"] == url:
                self._version, self._length = str(record["version"]), int(record["length"])
        if not self._version:  # Nothing could show that the rest belongs to this start.
            self.delete()

    def size(self) -> int:
        return self.file.stat().st_size if self.file.is_file() else 0

    def is_whole(self) -> bool:
        return 0 < self._length == self.size()

    def delete(self) -> None:
        self.file.unlink(missing_ok=True)
        self._record.unlink(missing_ok=True)

    def extend(self) -> None:
        """Ask for the rest of the file, or for all of it if the server has no such rest, and write what comes."""
        start = self.size() if self._version and self.size() < self._length else 0
        with self._request(start) as reply, explaining_full_disk(self.file):
            blocks = iter(lambda: reply.read(MIB), b"")
            first = next(blocks, b"")
            if not first:
                raise ValueError("the reply is empty")
            if not _is_partial(reply):
                if first.lstrip(codecs.BOM_UTF8).lstrip().startswith(b"<"):
                    raise ValueError("the reply is a web page, perhaps the login page of a proxy")
                start = 0
                self._start_anew(reply)
            require_disk(self.file.parent, self._length - start, f"the download of {self.name}")
            progress = counting(f"Downloading {self.name}", self._length or None, "bytes", start)
            with self.file.open("ab") as file, progress as advance:
                for block in chain([first], blocks):
                    advance(file.write(block))
        self._length = self._length or self.size()
        if not self.is_whole():
            raise OSError("the connection closed early")

    def _request(self, start: int) -> Any:
        """Return a reply that holds either the whole file, or the rest from `start` of the version that was begun."""
        if start:
            request = urllib.request.Request(self.url, headers={"Range": f"bytes={start}-", "If-Range": self._version})
            try:
                reply = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
            except urllib.error.HTTPError as error:
                if error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
            else:
                # Some servers heed Range and ignore If-Range.
                rest = (f"bytes {start}-{self._length - 1}/{self._length}", self._version)
                if not _is_partial(reply) or rest == (reply.headers["Content-Range"], _version_of(reply)):
                    return reply
                reply.close()
        return urllib.request.urlopen(self.url, timeout=_TIMEOUT_SECONDS)

    def _start_anew(self, reply: Any) -> None:
        self.delete()
        self._version, self._length = _version_of(reply), int(reply.headers.get("Content-Length", 0))
        write_json(self._record, {"url": self.url, "version": self._version, "length": self._length})


def _is_partial(reply: Any) -> bool:
    return reply.status == http.HTTPStatus.PARTIAL_CONTENT


def _version_of(reply: Any) -> str:
    """Return the text by which If-Range names this version of the file. A weak ETag may not be used for that."""
    etag = reply.headers.get("ETag", "")
    return etag if etag.startswith('"') else reply.headers.get("Last-Modified", "")
