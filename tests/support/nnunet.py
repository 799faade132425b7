"""Seeded results folders in nnU-Net's own format, and its own predictor to compare with."""

import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from benchmarks.nnunet_results import INTENSITIES, LABELS, REAL, TINY, seed_weights, write_results

__all__ = ["INTENSITIES", "LABELS", "REAL", "TINY", "nnunet_mask", "seed_weights", "write_results"]


def nnunet_mask(folder, scans, folds=(0,), mirroring=False, previous=None, checkpoint="checkpoint_final.pth"):
    """Return the (I, J, K) mask that nnU-Net's predictor makes of a NIfTI file, or of one for each channel.

    `previous` is the mask of the cascade's previous stage, as this function returns it.
    """
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    scans = [str(scan) for scan in (scans if isinstance(scans, list | tuple) else [scans])]
    predictor = nnUNetPredictor(use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), folds, checkpoint)
    with tempfile.TemporaryDirectory() as name:
        scratch, reader = Path(name), predictor.plans_manager.image_reader_writer_class()
        if previous is not None:
            nib.save(nib.Nifti1Image(previous, nib.load(scans[0]).affine), scratch / "previous.nii.gz")
            previous = reader.read_seg(str(scratch / "previous.nii.gz"))[0]
        threads = torch.get_num_threads()
        predictor.predict_single_npy_array(*reader.read_images(scans), previous, str(scratch / "mask"))
        torch.set_num_threads(threads)
        return np.array(nib.load(scratch / "mask.nii.gz").dataobj)
