"""Put instances together from their metadata and frames, for an archive of static files that sends no instances."""

import math
from pathlib import Path

from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian

from lowmem.archive.connection import Connection
from lowmem.archive.search import Series, checked_uid, json_text
from lowmem.archive.transfer import first_content
from lowmem.errors import LowmemError
from lowmem.utils.atomic import atomic_write
from lowmem.volumes.dicom.headers import reading

_ACCEPT = 'multipart/related; type="application/octet-stream"'  # uncompressed and little-endian


class SeriesInFrames:
    """This has the metadata of a series. Its `download` stands in for that of whole instances."""

    def __init__(self, connection: Connection, series: Series) -> None:
        client = DICOMwebClient(connection.url_of("wado"), connection)
        client.set_http_retry_params(retry=False)  # The connection does that.
        with reading(Path(series.uid)):
            items = client.retrieve_series_metadata(series.study.uid, series.uid)
            self._items = {checked_uid(json_text(item, "SOPInstanceUID")): item for item in items}
        if not self._items:
            raise LowmemError("The archive has no metadata of the series.")
        self.uids = list(self._items)

    def header(self, uid: str) -> Dataset:
        with reading(Path(uid)):
            return Dataset.from_json(self._items[uid], bulk_data_uri_handler=lambda *_: None)

    def download(self, connection: Connection, series: Series, uid: str, path: Path) -> str:
        """Write an instance to `path`, whole or not at all, and return its PatientID."""
        image, pixels = self.header(uid), bytearray()
        with reading(Path(uid)):
            length = math.prod([image.Rows, image.Columns, image.get("SamplesPerPixel") or 1, image.BitsAllocated]) // 8
            count = int(image.get("NumberOfFrames") or 1)
        for number in range(1, count + 1):
            with first_content(connection, series, f"{uid}/frames/{number}", _ACCEPT) as content:
                frame = b"".join(content)
            if len(frame) not in (length, length + length % 2):
                raise LowmemError(f"The archive sent {len(frame):,} bytes for a frame of {length:,}. Is it compressed?")
            pixels += frame[:length]
        with atomic_write(path) as file, reading(Path(uid)):
            del image[0x00020000:0x00030000]  # Some archives state the stored file's meta information.
            image.add_new("PixelData", "OW", bytes(pixels))
            image.file_meta, image.is_little_endian, image.is_implicit_VR = FileMetaDataset(), True, True
            image.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
            image.save_as(file, write_like_original=False)
        return str(image.get("PatientID") or "").strip()
