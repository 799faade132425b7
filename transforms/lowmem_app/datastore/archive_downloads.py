"""Keep copies of an archive's series and labels, in the folders in which MONAI Label keeps them."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from monailabel.datastore.dicom import DICOMwebClientX
from monailabel.datastore.utils.dicom import dicom_web_download_series

from lowmem import LowmemError
from lowmem.archive.fetch import fetch_series
from lowmem.archive.search import Series, json_text
from lowmem.archive.transfer import download
from lowmem.utils.atomic import replace_patiently
from lowmem.utils.backups import BACKUPS, move_away
from lowmem.volumes.dicom.headers import inspect_file, reading
from lowmem.volumes.files import open_volume
from lowmem_app.datastore.archive_index import ArchiveIndex, Segmentation
from lowmem_app.datastore.export import convert
from lowmem_app.datastore.pairing import FINAL


class Downloads:
    """Threads and processes may share the downloads. With `by_frame`, a scan's slices are asked for as bare pixels."""

    def __init__(self, index: ArchiveIndex, folder: Path, by_frame: bool) -> None:
        self.folder, self._index, self._by_frame = folder, index, by_frame

    def lock(self, name: str) -> FileLock:
        (locks := self.folder / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(locks / name)

    def scan(self, series: Series) -> Path:
        """Return the folder of a series, once it holds just the instances that the archive lists."""
        folder = self.folder / series.uid
        with self.lock(series.uid):
            # MONAI Label's own download may have been cut short, and a series may have grown since.
            present = {path.stem for path in folder.glob("*.dcm") if not inspect_file(path).fault}
            if present and len(present) == series.stated_instances:
                return folder
            uids = self._listed_by_frame(series) if self._by_frame else self._index.catalogue.instances(series)
            if present != set(uids):
                self.nifti_path(series.uid).unlink(missing_ok=True)
                usable = present.intersection(uids)
                if others := [path for path in folder.glob("*.dcm") if path.stem not in usable]:
                    move_away(others, folder, self.folder / BACKUPS / series.uid)
                if self._by_frame:
                    self._fetch_by_frame(series, uids, folder)
                else:
                    fetch_series(self._index.connection, series, uids, folder)
        return folder

    def nifti_path(self, scan: str) -> Path:
        return self.folder / f"{scan}.nii.gz"

    def as_nifti(self, scan: str) -> Path | None:
        """Return a downloaded series as a NIfTI file, or None if it is tilted, which Slicer cannot read from one."""
        with self.lock(scan):
            volume, path = open_volume(self.folder / scan), self.nifti_path(scan)
            if volume.geometry.is_sheared:
                path.unlink(missing_ok=True)
                return None
            with suppress(LowmemError):  # MONAI Label's own conversion spreads uneven slices evenly.
                if open_volume(path).geometry.coincides_with(volume.geometry):
                    return path
            convert(volume, path)
        return path

    def label_folder(self, segmentation: str) -> Path:
        return self.folder / "labels" / FINAL / segmentation

    def label(self, segmentation: Segmentation, scan: str) -> list[Path]:
        """Return the SEG files of this series that label `scan`."""
        files = [self.label_folder(segmentation.uid) / f"{uid}.dcm" for uid in sorted(segmentation.labels[scan])]
        for path in files:
            if not path.is_file():
                download(self._index.connection, segmentation.series, path.stem, path)
        return files

    def _client(self) -> DICOMwebClientX:
        return DICOMwebClientX(self._index.connection.url_of("wado"), self._index.connection)

    def _listed_by_frame(self, series: Series) -> list[str]:
        with reading(Path(series.uid)):
            items = self._client().retrieve_series_metadata(series.study.uid, series.uid)
            return [json_text(item, "SOPInstanceUID") for item in items]

    def _fetch_by_frame(self, series: Series, uids: list[str], folder: Path) -> None:
        """MONAI Label's download passes over a slice that fails, so its files are counted before they are used."""
        waiting = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(waiting, ignore_errors=True)
        with reading(Path(series.uid)):
            dicom_web_download_series(series.study.uid, series.uid, str(waiting), self._client(), frame_fetch=True)
        files = [path for path in waiting.glob("*.dcm") if inspect_file(path).frames]
        if missing := set(uids).difference(path.stem for path in files):
            raise LowmemError(f"{len(missing)} of the {len(uids)} slices could not be fetched as frames.")
        folder.mkdir(exist_ok=True)
        for path in files:
            replace_patiently(path, folder / path.name)
        shutil.rmtree(waiting)
