"""A CT from a CD's folder to its mask, by the command and through the server, beside the same scan as NIfTI."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk

from benchmarks import apps
from benchmarks.common import make_parser, workspace
from benchmarks.models import write_model
from benchmarks.server import Server
from lowmem.memory.peak import PeakMemory, TreeMemory
from lowmem.utils.units import GIB
from sample_data.dicom import write_series


def write_cd(scan: Path, folder: Path) -> Path:
    """Nested, and with a localizer, a copy of one slice and a viewer's files."""
    image = nib.Nifti1Image.from_filename(scan)
    slices = write_series(folder / "DICOM" / "PA1" / "ST1" / "SE2", np.asarray(image.dataobj), image.affine)
    localizer = pydicom.dcmread(slices[0])
    localizer.ImageType, localizer.ImageOrientationPatient = ["ORIGINAL", "PRIMARY", "LOCALIZER"], [1, 0, 0, 0, 0, -1]
    localizer.save_as(slices[0].with_name("SCOUT"))
    shutil.copy(slices[1], slices[1].with_name(f"{slices[1].name} (1)"))
    (folder / "autorun.inf").write_text("[autorun]\n")
    return folder


def peak_of(*arguments: object) -> tuple[int, float]:
    """The peak bytes and the seconds of a `lowmem` command."""
    command, start = [sys.executable, "-m", "lowmem", *map(str, arguments)], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process, PeakMemory(TreeMemory(process.pid)) as memory:
        if process.wait():
            raise RuntimeError(f"{command} has failed.")
    return memory.peak_bytes, time.monotonic() - start


def run(server: Server) -> str:
    """On the server's only scan, once it is listed."""
    deadline = time.monotonic() + 120
    while not (scans := server.client.datastore()["objects"]) and time.monotonic() < deadline:
        time.sleep(0.2)
    mask, _ = server.client.infer(apps.MODEL, next(iter(scans)), {"result_extension": ".nrrd"})
    return mask


def voxels_of(mask: Path | str) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(str(mask)), "LPS"))


def main() -> None:
    args = make_parser("dicom", __doc__, spacing_mm=1.5).parse_args()
    with workspace(args) as (folder, scan):
        model = write_model(folder, "probe", args.classes, args.spacing)
        (folder / "nifti").mkdir()
        forms = {"NIfTI": Path(shutil.copy(scan, folder / "nifti")), "CD": write_cd(scan, folder / "dicom" / "cd")}
        idle, _ = peak_of("segment", "--help")  # which imports all that the command does
        expected = None
        for name, path in forms.items():
            options = ("--model", model, "--app", folder, "--set", f"cache_dir={folder / name}.cache")
            peak, seconds = peak_of("segment", path, *options, "-o", mask := folder / f"{name}.nrrd")
            expected = voxels_of(mask) if expected is None else expected
            equal = np.mean(voxels_of(mask) == expected)
            print(f"{name}, command: {(peak - idle) / GIB:.2f} GiB, {seconds:.1f} s, {equal:.4%} equal", flush=True)
            with apps.ours(model, path.parent) as server:
                served = apps.measure(server, args.cap, run)
                equal = 0 if served.capped else np.mean(voxels_of(served.result) == expected)
            print(f"{name}, server: {served}, {equal:.4%} equal", flush=True)


if __name__ == "__main__":
    main()
