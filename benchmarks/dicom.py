"""Segment a CT from a CD's folder and from NIfTI, by the command and through the server, and compare the cost."""

import shutil
import time
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from benchmarks import apps
from benchmarks.common import load_nifti, make_parser, read_voxels, workspace
from benchmarks.measurement import measure_python, measure_server
from benchmarks.models import write_model
from benchmarks.server import Server
from sample_data.dicom import write_series


def write_cd(scan: Path, folder: Path) -> Path:
    """Write the scan as a CD has it: in nested folders, with a localizer, a duplicate slice and a viewer's file."""
    slices = write_series(folder / "DICOM" / "PA1" / "ST1" / "SE2", read_voxels(scan), load_nifti(scan).affine)
    localizer = pydicom.dcmread(slices[0])
    localizer.ImageType, localizer.ImageOrientationPatient = ["ORIGINAL", "PRIMARY", "LOCALIZER"], [1, 0, 0, 0, 0, -1]
    localizer.save_as(slices[0].with_name("SCOUT"))
    shutil.copy(slices[1], slices[1].with_name(f"{slices[1].name} (1)"))
    (folder / "autorun.inf").write_text("[autorun]\n")
    return folder


def run_when_listed(server: Server) -> Path:
    """Wait until the server lists its only scan, and Run on it."""
    deadline = time.monotonic() + 120
    while not (scans := server.client.datastore()["objects"]) and time.monotonic() < deadline:
        time.sleep(0.2)
    return apps.run(server, next(iter(scans)))


def read_lps_mask(mask: Path) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(str(mask)), "LPS"))


def main() -> None:
    args = make_parser("benchmarks.dicom", __doc__, spacing_mm=1.5).parse_args()
    with workspace(args) as (folder, scan):
        model = write_model(folder, "probe", args.classes, args.spacing)
        (folder / "nifti").mkdir()
        forms = {"NIfTI": Path(shutil.copy(scan, folder / "nifti")), "CD": write_cd(scan, folder / "dicom" / "cd")}
        idle_gib, _ = measure_python("-c", "from lowmem import load_model, segment")
        expected = None
        for name, path in forms.items():
            options = ("--model", model, "--app", folder, "--set", f"cache_dir={folder / name}.cache")
            mask = folder / f"{name}.nrrd"
            gib, seconds = measure_python("-m", "lowmem", "segment", path, *options, "-o", mask)
            expected = read_lps_mask(mask) if expected is None else expected
            equal = np.mean(read_lps_mask(mask) == expected)
            print(f"{name}, command: {gib - idle_gib:.2f} GiB, {seconds:.1f} s, {equal:.4%} equal", flush=True)
            with apps.ours(model, path.parent) as server:
                served = measure_server(server, args.cap, run_when_listed)
                equal = 0 if served.capped else np.mean(read_lps_mask(served.result) == expected)
            print(f"{name}, server: {served}, {equal:.4%} equal", flush=True)


if __name__ == "__main__":
    main()
