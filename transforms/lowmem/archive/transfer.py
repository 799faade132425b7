"""Stream one instance from the archive into a file (WADO-RS), or from a file to the archive (STOW-RS).

dicomweb-client would hold an instance in memory several times, and encode it anew. Here its bytes pass unchanged.
"""

import io
import logging
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from email.message import Message
from pathlib import Path

import requests
from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.tag import Tag

from lowmem.archive.connection import ArchiveError, Connection, status_text
from lowmem.archive.local_files import LocalInstance
from lowmem.archive.search import Series, json_text, json_values
from lowmem.errors import LowmemError
from lowmem.utils.atomic import atomic_write
from lowmem.volumes.dicom.headers import reading

logger = logging.getLogger(__name__)

CHUNK_BYTES = 2**20
_MULTIPART = 'multipart/related; type="application/dicom"'
_FRAME_GROUPS = b"\x00\x52\x30\x92"  # the tag of a SEG's first long element
_FAILURES = {  # by the leading digits of a Failure Reason
    "0110": "it could not be processed",
    "0111": "its UID is in use",
    "0122": "the archive does not take this kind of object",
    "0124": "the login may not store it",
    "A7": "the archive is out of space",
    "A9": "it does not match its class",
    "C122": "the archive does not take its transfer syntax",
    "C": "the archive cannot read it",
}


def download(connection: Connection, series: Series, uid: str, path: Path) -> str:
    """Write an instance to `path`, whole or not at all, and return its PatientID."""
    with first_content(connection, series, uid) as content, atomic_write(path) as file:
        file.writelines(content)
        file.flush()
        return _checked_patient(Path(file.name), series, uid)


def seg_header(connection: Connection, series: Series, uid: str) -> Dataset:
    """Return the tags before a SEG's frames, and hang up. The archive's metadata would describe every frame."""
    start, last = bytearray(), Tag("PerFrameFunctionalGroupsSequence")
    with first_content(connection, series, uid) as content:
        for chunk in content:
            start += chunk
            if _FRAME_GROUPS in start[:-12]:  # The rest of that element's own header has arrived as well.
                break
    with reading(Path(uid)):
        header = read_partial(io.BytesIO(start), lambda tag, *_: tag >= last, force=True)
        if header.get("SOPInstanceUID") != uid:
            raise LowmemError(f"What the archive sent is not the instance {uid}.")
        return header


@contextmanager
def first_content(
    connection: Connection, series: Series, uid: str, accept: str = f"{_MULTIPART}; transfer-syntax=*"
) -> Iterator[Iterator[bytes]]:
    """Yield the chunks of the instance `uid`, or of a part of it such as `UID/frames/1`."""
    url = f"{connection.url_of('wado')}/studies/{series.study.uid}/series/{series.uid}/instances/{uid}"
    # A chunk of a gzipped mask could inflate to a thousand times its size.
    headers = {"Accept": accept, "Accept-Encoding": "identity"}
    with connection.get(url, headers=headers, stream=True) as response:
        if response.status_code != 200:
            raise LowmemError(f"The archive answered {status_text(response)} for the instance {uid}.")
        content_type, chunks = Message(), _chunks(connection, response)
        content_type["Content-Type"] = response.headers.get("Content-Type", "")
        boundary = content_type.get_boundary()  # Some archives send the bare file.
        yield first_part(chunks, boundary.encode()) if boundary else chunks


def first_part(chunks: Iterable[bytes], boundary: bytes) -> Iterator[bytes]:
    """Yield the content of a multipart message's first part, and raise if its end does not come."""
    delimiter = b"\r\n--" + boundary
    ends, held = [delimiter, b"\r\n\r\n", delimiter], b"\r\n"  # of the preamble, the part's headers and its content
    for chunk in chunks:
        held += chunk
        while ends:
            before, end, after = held.partition(ends[0])
            if not end:  # The last bytes may be the start of one.
                before, after = held[: -len(delimiter)], held[-len(delimiter) :]
            if len(ends) == 1:
                yield before
            held = after
            if not end:
                break
            ends.pop(0)
        if not ends:  # Reading on to the end keeps the connection open for the next instance.
            held = b""
    if ends:
        raise LowmemError("The archive's answer breaks off within an instance.")


def _chunks(connection: Connection, response: requests.Response) -> Iterator[bytes]:
    try:
        yield from response.iter_content(CHUNK_BYTES)
    except requests.RequestException as error:  # The next series may well arrive.
        raise LowmemError(str(connection.broken(error))) from None


def _checked_patient(path: Path, series: Series, uid: str) -> str:
    last = Tag("SeriesInstanceUID")
    try:
        with path.open("rb") as file, reading(path):
            header = read_partial(file, lambda tag, *_: tag > last, defer_size=1024, force=True)
            if (header.get("SOPInstanceUID"), header.get("SeriesInstanceUID")) == (uid, series.uid):
                return str(header.get("PatientID") or "").strip()
    except LowmemError:
        pass
    raise LowmemError(f"What the archive sent is not the instance {uid}.")


class _Message:
    """A multipart message whose length is known, and which can be sent again."""

    def __init__(self, instance: LocalInstance, boundary: str) -> None:
        self._path = instance.path
        self._head = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + instance.missing_header
        self._tail = f"\r\n--{boundary}--\r\n".encode()

    def __len__(self) -> int:
        return len(self._head) + self._path.stat().st_size + len(self._tail)

    def __iter__(self) -> Iterator[bytes]:
        yield self._head
        with self._path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        yield self._tail


def upload(connection: Connection, instance: LocalInstance) -> bool:
    """Send an instance, and raise if it is refused. Return False if the reply does not say that it was stored."""
    boundary = uuid.uuid4().hex
    headers = {"Content-Type": f"{_MULTIPART}; boundary={boundary}", "Accept": "application/dicom+json"}
    url = f"{connection.url_of('stow')}/studies"
    response = connection.post(url, data=_Message(instance, boundary), headers=headers)
    if response.status_code in (404, 405, 501):
        raise ArchiveError(f"The archive {connection.url} does not store anything ({status_text(response)}).")
    try:
        reply = response.json()
        reply = reply[0] if isinstance(reply, list) and reply else reply
        failed = [*json_values(reply, "FailedSOPSequence"), *json_values(reply, "OtherFailuresSequence")]
        reasons = [_code(json_text(item, "FailureReason")) for item in failed]
        warnings = {
            json_text(item, "ReferencedSOPInstanceUID"): _code(json_text(item, "WarningReason"))
            for item in json_values(reply, "ReferencedSOPSequence")
        }
    except (ValueError, TypeError, AttributeError):
        reasons, warnings = [], {}
    if reasons and reasons[0]:
        meaning = next((text for start, text in _FAILURES.items() if reasons[0].startswith(start)), "a code of its own")
        raise LowmemError(f"The archive refused it with the reason {reasons[0]}: {meaning}.")
    if reasons or not response.ok:
        raise LowmemError(f"The archive refused it ({status_text(response)}).")
    if warning := warnings.get(instance.uid):
        logger.warning("%s is stored with the warning %s, so the archive may have changed it.", instance.path, warning)
    return instance.uid in warnings


def _code(number: str) -> str:
    """Spell a status in hexadecimal, as the standard does."""
    return f"{int(number):04X}" if number.isdecimal() and int(number) else ""
