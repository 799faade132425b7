"""Turn a clean series into DICOM as scanners, archives and anonymisers leave it."""

from copy import deepcopy

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import encaps, uid
from pydicom.dataset import Dataset

from sample_data.dicom import write_series
from tests.support.helpers import affine_for, blobs

AFFINE = affine_for("LPS", (0.8, 1.1, 2.5))
VOXELS = blobs((20, 18, 9))


def clean(folder, seed=0, voxels=VOXELS, affine=AFFINE):
    return write_series(folder, voxels, affine, seed)


def edit(path, to=None, **tags):
    """Set tags in a file. A tag that is given as None is removed."""
    image = pydicom.dcmread(path)
    for name, value in tags.items():
        if value is None:
            image.pop(name, None)
        else:
            setattr(image, name, value)
    image.save_as(to or path)
    return to or path


def edit_all(paths, **tags):
    """Set tags in every file. A function gives the value for each slice's index."""
    for k, path in enumerate(paths):
        edit(path, **{name: value(k) if callable(value) else value for name, value in tags.items()})
    return paths


def at_heights(folder, heights, digits=6, numbers=None):
    """Write a series whose every voxel holds ten times its height in mm."""
    paths = clean(folder, voxels=np.broadcast_to(np.rint(10 * np.array(heights)), (4, 5, len(heights))))
    numbers = range(len(heights)) if numbers is None else numbers
    return edit_all(
        paths, ImagePositionPatient=lambda k: [3, 4, f"{heights[k]:.{digits}f}"], InstanceNumber=lambda k: numbers[k]
    )


def dataset(**tags):
    item = Dataset()
    item.update(tags)
    return item


def as_enhanced(paths, to, keep=False):
    """Join these slices into one file, with its frames in the order of the files' names."""
    slices = [pydicom.dcmread(path) for path in sorted(paths)]
    whole = deepcopy(slices[0])
    whole.SOPClassUID = whole.file_meta.MediaStorageSOPClassUID = uid.EnhancedCTImageStorage
    whole.NumberOfFrames, whole.PixelData = len(slices), b"".join(each.PixelData for each in slices)
    whole.SharedFunctionalGroupsSequence = [
        dataset(
            PixelMeasuresSequence=[dataset(PixelSpacing=whole.PixelSpacing)],
            PlaneOrientationSequence=[dataset(ImageOrientationPatient=whole.ImageOrientationPatient)],
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=each.ImagePositionPatient)],
            PixelValueTransformationSequence=[dataset(RescaleSlope=each.RescaleSlope, RescaleIntercept=-1024)],
            FrameContentSequence=[dataset(TemporalPositionIndex=each.get("TemporalPositionIdentifier", 1))],
        )
        for each in slices
    ]
    for name in ("PixelSpacing", "ImageOrientationPatient", "ImagePositionPatient", "RescaleSlope", "RescaleIntercept"):
        del whole[name]
    for path in [] if keep else paths:
        path.unlink()
    whole.save_as(to)
    return to


def recode(path, syntax, fragments=1):
    """Rewrite the file in a lossless transfer syntax. ITK encodes JPEG and JPEG 2000."""
    image = pydicom.dcmread(path)
    frames = image.pixel_array.reshape(-1, image.Rows, image.Columns)
    if syntax == "RLE":
        image.compress(uid.RLELossless, encoding_plugin="pydicom")
    elif syntax in ("JPEG", "JPEG2000"):
        packed = []
        for frame in frames:
            sitk.WriteImage(sitk.GetImageFromArray(frame), str(path), True, imageIO="GDCMImageIO", compressor=syntax)
            written = pydicom.dcmread(path)
            packed.append(next(encaps.generate_pixel_data_frame(written.PixelData, 1)))
        image.file_meta.TransferSyntaxUID = written.file_meta.TransferSyntaxUID
        assert image.file_meta.TransferSyntaxUID.is_compressed
        image.add_new("PixelData", "OB", encaps.encapsulate(packed, fragments, has_bot=False))
    else:
        image.file_meta.TransferSyntaxUID = syntax
        image.is_little_endian, image.is_implicit_VR = syntax.is_little_endian, syntax.is_implicit_VR
        image.PixelData = frames.astype(frames.dtype.newbyteorder("<" if syntax.is_little_endian else ">")).tobytes()
    image.save_as(path, write_like_original=False)
    return path


def without_preamble(path, keeps_meta):
    content = path.read_bytes()
    path.write_bytes(content[132 if keeps_meta else 144 + pydicom.dcmread(path).file_meta[0x00020000].value :])


def segmentation(to, like, kind, frames, names, **tags):
    """Write a DICOM SEG file. Each of `frames` is (segment number or None, slice's file, (I, J) values)."""
    whole = pydicom.dcmread(as_enhanced([like], to, keep=True))
    labelmap_storage = uid.UID("1.2.840.10008.5.1.4.1.1.66.7")
    whole.SOPClassUID = labelmap_storage if kind == "LABELMAP" else uid.SegmentationStorage
    whole.update({"Modality": "SEG", "SegmentationType": kind, "NumberOfFrames": len(frames), **tags})
    whole.BitsAllocated, whole.BitsStored, whole.HighBit, whole.PixelRepresentation = 8, 8, 7, 0
    whole.SegmentSequence = [dataset(SegmentNumber=number, SegmentLabel=name) for number, name in names.items()]
    whole.PerFrameFunctionalGroupsSequence = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=pydicom.dcmread(path).ImagePositionPatient)],
            SegmentIdentificationSequence=[dataset(ReferencedSegmentNumber=number)] if number else [],
        )
        for number, path, _ in frames
    ]
    if "PixelPaddingValue" in whole:
        whole["PixelPaddingValue"].VR = "US"
    whole.PixelData = b"".join(values.T.astype(np.uint8).tobytes() for _, _, values in frames)
    whole.save_as(to, write_like_original=False)
    return to


def cut(path, length):
    """Truncate the file to `length` bytes."""
    path.write_bytes(path.read_bytes()[:length])


def moved(paths, folder_of):
    """Move slice k into the subfolder `folder_of(k)`."""
    for k, path in enumerate(paths):
        (folder := path.parent / folder_of(k)).mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
