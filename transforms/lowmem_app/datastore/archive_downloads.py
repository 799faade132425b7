"""Keep copies of an archive's series and labels, in the folders in which MONAI Label keeps them."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lowmem import LowmemError
from lowmem.archive.fetch import fetch_series
from lowmem.archive.frames import SeriesInFrames
from lowmem.archive.search import Series
from lowmem.archive.transfer import download
from lowmem.utils.backups import BACKUPS, move_away
from lowmem.volumes.dicom.headers import inspect_file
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
            # MONAI Label's own download may have been cut short, and a series may have been sent again since.
            present = {path.stem for path in folder.glob("*.dcm") if _is_whole(path)}
            frames = SeriesInFrames(self._index.connection, series) if self._by_frame else None
            uids = frames.uids if frames else self._index.catalogue.instances(series)
            if present != set(uids):
                self.nifti_path(series.uid).unlink(missing_ok=True)
                for path in [path for path in folder.glob("*.dcm") if path.stem not in present]:
                    path.unlink()
                if withdrawn := [folder / f"{uid}.dcm" for uid in present.difference(uids)]:
                    move_away(withdrawn, folder, self.folder / BACKUPS / series.uid)
                fetch_series(self._index.connection, series, uids, folder, frames.download if frames else download)
        return folder

    def remove(self, scan: str) -> None:
        with self.lock(scan):
            self.nifti_path(scan).unlink(missing_ok=True)
            shutil.rmtree(self.folder / scan, ignore_errors=True)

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


def _is_whole(path: Path) -> bool:
    return not ((contents := inspect_file(path)).fault or contents.is_unknown)
