"""Read the pixels of a DICOM file one frame at a time. SimpleITK decodes the compressed ones."""

import math
import struct
import tempfile
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

from lowmem.errors import LowmemError

PIXEL_DATA = pydicom.tag.Tag("PixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_BIG_ENDIAN = (uid.ExplicitVRBigEndian, "1.2.840.113619.5.2")  # the second is GE's own
_ITEM, _END_OF_ITEMS = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_STARTS_OF_FRAMES = (b"\xff\xd8\xff", b"\xff\x4f\xff")  # the markers of JPEG and JPEG-LS, and of JPEG 2000

Fragment = tuple[int, int]  # the offset in the file and the length, in bytes


@dataclass(frozen=True, slots=True)
class PixelData:
    """This record says where and how a file stores its frames. It holds no pixels."""

    path: Path
    start: int  # the offset in the file, or in what a deflated file inflates to
    syntax: str
    is_encapsulated: bool
    size: tuple[int, int]  # columns and rows
    frames: int
    bits_allocated: int
    bits_stored: int
    is_signed: bool

    @classmethod
    def from_header(cls, path: Path, header: pydicom.Dataset) -> "PixelData":
        """Locate the pixels. Raise an EOFError if the file is too short, where ITK would fill in zeros."""
        if PIXEL_DATA not in header:
            raise EOFError
        element: Any = header._dict[PIXEL_DATA]  # every public way to it would read the pixels
        plain = uid.ExplicitVRLittleEndian if header.is_little_endian else uid.ExplicitVRBigEndian
        bits = int(header.BitsAllocated)
        pixels = cls(
            path,
            element.value_tell,
            str(header.file_meta.get("TransferSyntaxUID") or plain),
            element.length == _UNDEFINED_LENGTH,
            (int(header.Columns), int(header.Rows)),
            int(header.get("NumberOfFrames") or len(header.get("PerFrameFunctionalGroupsSequence", ())) or 1),
            bits,
            min(int(header.get("BitsStored") or bits), bits),
            bool(header.get("PixelRepresentation")),
        )
        if bits not in (1, 8, 16, 32) or min(*pixels.size, pixels.frames) < 1:
            raise ValueError(f"it states {pixels.frames} frame(s) of {pixels.size} pixels with {bits} bits")
        if pixels.is_encapsulated:
            with path.open("rb") as file:
                pixels._fragments(file)
        else:
            rest = math.inf if pixels._is_deflated else path.stat().st_size - pixels.start
            if 8 * min(element.length, rest) < math.prod(pixels.size) * pixels.frames * bits:
                raise EOFError
        return pixels

    @property
    def _is_deflated(self) -> bool:
        return self.syntax == uid.DeflatedExplicitVRLittleEndian

    def read(self, indices: Iterable[int]) -> Generator[np.ndarray, None, None]:
        """Yield the stored values of these frames, each as a flat array.

        Peak memory is one frame, except that a deflated file is inflated whole.
        """
        try:
            with self.path.open("rb") as file:
                if self.is_encapsulated:
                    fragments = self._fragments(file)
                    for index in indices:
                        yield self._decode(b"".join(_bytes_at(file, *part) for part in fragments[index]))
                    return
                inflated = pydicom.dcmread(file).PixelData if self._is_deflated else None
                bits = math.prod(self.size) * self.bits_allocated
                for index in indices:
                    first, first_bit = divmod(index * bits, 8)
                    length = -(-(first_bit + bits) // 8)
                    data = inflated[first : first + length] if inflated else _bytes_at(file, self.start + first, length)
                    yield self._unpack(data, first_bit)
        except (EOFError, OSError, RuntimeError, ValueError) as error:
            raise LowmemError(
                f"{self.path} is damaged, or ITK has no decoder for {uid.UID(self.syntax).name}: its pixels cannot be "
                "read. Copy it again, or export it uncompressed."
            ) from error

    def _unpack(self, data: bytes, first_bit: int) -> np.ndarray:
        if self.bits_allocated == 1:
            bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            return bits[first_bit : first_bit + math.prod(self.size)]
        order = ">" if self.syntax in _BIG_ENDIAN else "<"
        values = np.frombuffer(data, f"{order}{'i' if self.is_signed else 'u'}{self.bits_allocated // 8}")
        # The bits above the stored ones may hold an overlay, or lack the sign.
        unused_bits = self.bits_allocated - self.bits_stored
        return values << unused_bits >> unused_bits if unused_bits else values

    def _fragments(self, file: IO[bytes]) -> list[list[Fragment]]:
        """Return the fragments of each compressed frame. pydicom would read all the pixels to find them."""
        items, offset = [], self.start
        while (head := _bytes_at(file, offset, 8)).startswith(_ITEM):
            items.append((offset + 8, struct.unpack("<I", head[4:])[0]))
            offset = sum(items[-1])
        fragments = items[1:]  # after the table of offsets, which may be empty
        if not head.startswith(_END_OF_ITEMS) or len(fragments) < self.frames:
            raise EOFError
        if self.frames == 1:
            return [fragments]
        frames: list[list[Fragment]] = []
        for fragment in fragments:
            if len(fragments) == self.frames or not frames or _bytes_at(file, fragment[0], 3) in _STARTS_OF_FRAMES:
                frames.append([])
            frames[-1].append(fragment)
        if len(frames) != self.frames:
            raise ValueError(f"it states {self.frames} frames and holds {len(frames)}")
        return frames

    def _decode(self, data: bytes) -> np.ndarray:
        """Decode one frame. ITK reads only whole files, so it gets one, with no other tag that it could refuse."""
        import SimpleITK as sitk  # a large library, which most scans do not need

        frame = pydicom.Dataset()
        frame.file_meta = pydicom.dataset.FileMetaDataset()
        frame.file_meta.TransferSyntaxUID = uid.UID(self.syntax)
        frame.is_little_endian, frame.is_implicit_VR = True, False
        frame.SOPClassUID, frame.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.UID("1.2")
        frame.Columns, frame.Rows = self.size
        frame.SamplesPerPixel, frame.PhotometricInterpretation = 1, "MONOCHROME2"
        frame.BitsAllocated, frame.BitsStored = self.bits_allocated, self.bits_stored
        frame.HighBit, frame.PixelRepresentation = self.bits_stored - 1, int(self.is_signed)
        frame.add_new(PIXEL_DATA, "OB", encapsulate([data]))
        with tempfile.TemporaryDirectory(prefix="lowmem-") as folder:
            frame.save_as(path := Path(folder) / "frame.dcm", write_like_original=False)
            image = sitk.ReadImage(str(path), imageIO="GDCMImageIO")
        return sitk.GetArrayFromImage(image).reshape(math.prod(self.size))


def _bytes_at(file: IO[bytes], start: int, length: int) -> bytes:
    file.seek(start)
    if len(data := file.read(length)) < length:
        raise EOFError
    return data
