"""A real Orthanc that holds a few phantoms, and a server that has it as its studies."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pydicom

import lowmem
from benchmarks.server import Server, copy_app, serving
from sample_data.dicom import write_series
from tests.support import balls
from tests.support.helpers import make_model
from tests.support.orthanc import PASSWORD, USER, running_orthanc

SHAPE, AFFINE = balls.centred()
# The slices of each phantom, in the order of their numbers. Each is a plane of the even grid.
SLICES = {
    "ascending": list(range(SHAPE[2])),
    "descending": list(range(SHAPE[2]))[::-1],
    "uneven": [*range(0, 16, 2), *range(16, SHAPE[2])],
}
LOGIN = {"MONAI_LABEL_DICOMWEB_USERNAME": USER, "MONAI_LABEL_DICOMWEB_PASSWORD": PASSWORD, "no_proxy": "*"}


@dataclass(frozen=True)
class Phantom:
    patient: str
    study: str
    series: str
    files: list[Path]  # from the feet to the head, as is K
    truth: np.ndarray  # (I, J, K), with a plane for each file
    affine: np.ndarray  # of the even grid


def write_phantom(folder: Path, planes: list[int]) -> Phantom:
    """Write these planes of the three balls as a CT of a patient of its own, who is named after the folder."""
    files = write_series(folder, balls.scanned(SHAPE, AFFINE), AFFINE)
    tags = {"PatientID": f"PHANTOM-{folder.name.upper()}", "PatientName": f"Phantom^{folder.name}"}
    tags |= {"StudyDate": "20240115", "StudyTime": "120000", "SeriesNumber": 2, "SeriesDescription": "Three balls"}
    for plane, file in enumerate(files):
        image = pydicom.dcmread(file)
        file.unlink()
        if plane in planes:
            image.update(tags | {"InstanceNumber": planes.index(plane) + 1, "WindowCenter": 50, "WindowWidth": 400})
            image.save_as(file)
    kept = sorted(planes)
    uids = str(image.StudyInstanceUID), str(image.SeriesInstanceUID)
    return Phantom(tags["PatientID"], *uids, [files[k] for k in kept], balls.truth(SHAPE, AFFINE)[..., kept], AFFINE)


@dataclass
class Site:
    """The server has the model `m`, which knows the balls and declares values with gaps for them."""

    folder: Path
    url: str  # Orthanc's
    scans: dict[str, Phantom]
    server: Server = field(init=False)
    running: ExitStack = field(default_factory=ExitStack)

    def store(self, *paths: Path) -> None:
        with patch.dict(os.environ, {"LOWMEM_ARCHIVE_USER": USER, "LOWMEM_ARCHIVE_PASSWORD": PASSWORD}):
            os.environ.pop("LOWMEM_ARCHIVE_TOKEN", None)
            lowmem.store_in_archive(self.url, paths, all_objects=True)

    def start(self, downloads: str = "downloads", conf: dict[str, object] | None = None, **settings: str) -> None:
        """Start the server, or start it again. `settings` are MONAI Label's for DICOMweb, without their prefix."""
        self.running.close()
        settings |= {"CACHE_PATH": str(self.folder / downloads)}
        conf = {"models": "m", "labels": "liver:5,spleen:1,lesion:9", "cache_dir": self.folder / "cache"} | (conf or {})
        with patch.dict(os.environ, {f"MONAI_LABEL_DICOMWEB_{name}": value for name, value in settings.items()}):
            self.server = self.running.enter_context(serving(self.folder / "app", self.url, conf))


@contextmanager
def archive_site(folder: Path) -> Iterator[Site]:
    with patch.dict(os.environ, LOGIN), running_orthanc(folder / "orthanc") as (url, _):
        site = Site(folder, url, {name: write_phantom(folder / name, planes) for name, planes in SLICES.items()})
        site.store(*(folder / name for name in SLICES))
        balls.publish_knowing_weights(make_model(copy_app(folder / "app"), **balls.SETTINGS))
        with site.running:
            site.start()
            yield site
