"""Open a CT from a private Orthanc, and count its labelled series, beside MONAI Label's own datastore."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from dicomweb_client import DICOMwebClient
from monailabel.config import settings
from monailabel.datastore.dicom import DICOMWebDatastore
from pydicom import uid

import lowmem
from benchmarks.common import scratch_folder
from benchmarks.measurement import measure_python
from lowmem.cache.store import Cache
from lowmem_app.datastore.dicomweb import ArchiveStudies
from sample_data.cohort_images import dataset, derived_uid, save, study_tags, write_ct
from tests.archive.fake import instance
from tests.support.orthanc import PASSWORD, USER, running_orthanc

_IMPORTS = """
import sys, dicomweb_client, requests
from monailabel.datastore.dicom import DICOMWebDatastore
from lowmem_app.datastore.dicomweb import ArchiveStudies, Cache
"""
_OURS = "studies = ArchiveStudies(sys.argv[1], Cache)"
_STOCK = """
session = requests.Session()
session.auth = ArchiveStudies(sys.argv[1], Cache).connection.auth
studies = DICOMWebDatastore(dicomweb_client.DICOMwebClient(sys.argv[1], session), {"Modality": "CT"}, sys.argv[2])
"""
_OPEN = "\nstudies.get_image_uri(studies.list_images()[0])"


def compare_opening(url: str, folder: Path, slices: int) -> None:
    hounsfield = np.zeros((512, 512, slices), np.int16)
    write_ct(folder / "CT", study_tags("PHANTOM-CT", "20240115", 70, derived_uid("benchmark")), hounsfield, np.eye(4))
    lowmem.store_in_archive(url, folder / "CT", all_objects=True)
    for name, code in (("imports alone", ""), ("lowmem", _OURS + _OPEN), ("MONAI Label", _STOCK + _OPEN)):
        gib, seconds = measure_python("-c", _IMPORTS + code, url, folder / "stock")
        print(f"Opening {slices} slices, {name}: {gib:.3f} GiB, {seconds:.1f} s in all", flush=True)


def compare_counting(url: str, folder: Path, count: int) -> None:
    for number in range(count):
        patient, study = f"PHANTOM-{number}", f"1.{number}"
        save(instance(patient, study, f"{study}.1"), folder / "many" / study)
        if number % 2:
            tags = {"Modality": "SEG", "ReferencedSeriesSequence": [dataset(SeriesInstanceUID=f"{study}.1")]}
            seg = instance(patient, study, f"{study}.2", sop_class=uid.SegmentationStorage, **tags)
            seg.add_new("PixelData", "OB", bytes(2))
            save(seg, folder / "many" / f"{study}.2")
    lowmem.store_in_archive(url, folder / "many", all_objects=True)
    first = ArchiveStudies(url, Cache)
    stock = DICOMWebDatastore(DICOMwebClient(url, first.connection), {"Modality": "CT"}, str(folder / "stock"))
    stock._observer.stop()  # It would write its lock file anew while the folder is being deleted.
    steps = {
        "MONAI Label, /info at each start and every two hours": stock.status,
        "lowmem, listing in the background at the first start": first.refresh,
        "lowmem, /info": first.status,
        "lowmem, listing later and in Train": lambda: ArchiveStudies(url, Cache).refresh(),
    }
    for name, step in steps.items():
        start = time.perf_counter()
        result = step()
        print(f"{count} series, {name}: {time.perf_counter() - start:.4f} s {result or ''}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.archive_studies", description=__doc__)
    parser.add_argument("--slices", type=int, default=500, help="the number of slices of the 512×512 CT")
    parser.add_argument("--series", type=int, default=1000, help="the number of further series, half of them labelled")
    parser.add_argument("--work-dir", type=Path, help="put the files here, not in the temporary folder")
    args = parser.parse_args()
    os.environ.pop("LOWMEM_ARCHIVE_TOKEN", None)
    os.environ.update(LOWMEM_ARCHIVE_USER=USER, LOWMEM_ARCHIVE_PASSWORD=PASSWORD, no_proxy="*")
    with scratch_folder(args.work_dir) as folder, running_orthanc(folder / "orthanc") as (url, _):
        os.environ["MONAI_LABEL_DICOMWEB_CACHE_PATH"] = settings.MONAI_LABEL_DICOMWEB_CACHE_PATH = str(folder / "ours")
        compare_opening(url, folder, args.slices)
        compare_counting(url, folder, args.series)


if __name__ == "__main__":
    main()
