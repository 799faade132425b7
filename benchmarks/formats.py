"""Measure `lowmem.segment` on one scan in each file format, each time in a fresh process with a cold cache."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk

import lowmem
from benchmarks.common import load_nifti, make_parser, read_voxels, workspace, write_reoriented
from benchmarks.models import write_model
from lowmem.utils.units import GIB
from sample_data.dicom import write_series


def write_formats(scan: Path, folder: Path) -> list[Path]:
    """Return the scan and a copy in each format. Writing them holds whole volumes in RAM, and is not measured."""
    voxels, affine, itk_image = read_voxels(scan), load_nifti(scan).affine, sitk.ReadImage(str(scan))
    for name, compressed in [("gzip.nrrd", True), ("raw.nhdr", False), ("zlib.mha", True)]:
        sitk.WriteImage(itk_image, str(folder / name), compressed, compressionLevel=1)
    nib.save(nib.Nifti2Image(voxels, affine, nib.Nifti2Header(endianness=">"), dtype=">f8"), folder / "doubles.nii")
    write_reoriented(scan, "PIL", folder / "sagittal.nii")
    write_series(folder / "dicom", voxels, affine)
    names = ("gzip.nrrd", "raw.nhdr", "zlib.mha", "dicom", "doubles.nii", "sagittal.nii")
    return [scan, *(folder / name for name in names)]


def segment(scan: Path, model_file: Path, mask: Path) -> tuple[float, float]:
    """Return the GiB above idle and the seconds that the Run reports."""
    model = lowmem.load_model(model_file, {"cache_dir": mask.with_suffix(".cache")}, model_file.parent)
    result = lowmem.segment(scan, model, mask)
    return result.memory["measured"]["ram_bytes"] / GIB, result.seconds


def main() -> None:
    sitk.ProcessObject.SetGlobalWarningDisplay(False)  # ITK warns of NIfTI fields that MetaImage cannot hold
    args = make_parser("benchmarks.formats", __doc__, spacing_mm=1.5, capped=False).parse_args()
    with workspace(args) as (folder, scan):
        model, masks = write_model(folder, "probe", 13, args.spacing), []
        for number, path in enumerate(write_formats(scan, folder)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                gib, seconds = pool.submit(segment, path, model, mask := folder / f"mask{number}.nii").result()
            masks.append(np.asarray(nib.as_closest_canonical(nib.load(mask)).dataobj))
            equal = np.mean(masks[-1] == masks[0])
            print(f"{path.name:>16}: {gib:.2f} GiB, {seconds:.1f} s, {equal:.4%} of voxels as in the first", flush=True)
            del masks[1:]


if __name__ == "__main__":
    main()
