"""Write a CT as a DICOM series, with pydicom."""

from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset


def write_series(
    folder: Path, voxels: np.ndarray, affine: np.ndarray, seed: int = 0, compress: bool = False, slopes: bool = False
) -> list[Path]:
    """Write (I, J, K) Hounsfield units with an RAS affine, and return the files in the order of K.

    The files' names and numbers are shuffled. With `slopes`, every other slice is stored on another scale.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lps, random = np.diag([-1, -1, 1, 1]) @ affine, np.random.default_rng(seed)
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    study, series, frame = (uid.generate_uid(entropy_srcs=[folder.name, str(seed), what]) for what in "abc")
    paths = []
    for k, number in enumerate(random.permutation(voxels.shape[2]).tolist()):
        slope = 0.5 if slopes and k % 2 else 1
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.is_little_endian, image.is_implicit_VR = True, False
        image.SOPClassUID, image.SOPInstanceUID = uid.CTImageStorage, f"{series[:50]}.1{number}"
        image.StudyInstanceUID, image.SeriesInstanceUID, image.FrameOfReferenceUID = study, series, frame
        image.Modality, image.PatientID, image.InstanceNumber = "CT", "phantom", number
        image.ImagePositionPatient = [f"{mm:.6f}" for mm in (lps @ [0, 0, k, 1])[:3]]
        image.ImageOrientationPatient = [f"{n:.8f}" for n in (lps[:3, :2] / spacing[:2]).T.ravel()]
        image.PixelSpacing, image.SliceThickness = [f"{spacing[1]:.6f}", f"{spacing[0]:.6f}"], f"{spacing[2]:.6f}"
        image.Columns, image.Rows = voxels.shape[:2]
        image.SamplesPerPixel, image.PhotometricInterpretation = 1, "MONOCHROME2"
        image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, 16, 15, 1
        image.RescaleSlope, image.RescaleIntercept = slope, -1024
        image.PixelData = ((voxels[..., k].T + 1024) / slope).astype("<i2").tobytes()
        if compress:
            image.compress(uid.RLELossless, encoding_plugin="pydicom")
        paths.append(folder / f"IM{number:04d}")
        image.save_as(paths[-1], write_like_original=False)
    return paths
