"""Fetch a cohort from an archive into a folder."""

import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath

from lowmem.archive.connection import TIMEOUT_SECONDS, ArchiveError, Connection
from lowmem.archive.patient_list import read_patient_list
from lowmem.archive.search import Catalogue, Series, Study, checked_uid
from lowmem.archive.transfer import download
from lowmem.errors import DiskError, LowmemError
from lowmem.utils.atomic import remove_abandoned, replace_patiently
from lowmem.utils.progress import with_progress
from lowmem.utils.text import list_text

logger = logging.getLogger(__name__)

_MODALITY_OF = {"PET": "PT", "MRI": "MR", "RTSS": "RTSTRUCT"}
_LONGEST_ID = 40  # characters in a folder's name. Windows limits a whole path to 260.
Download = Callable[[Connection, Series, str, Path], str]


def fetch_from_archive(
    url: str,
    folder: str | os.PathLike,
    *,
    patients: str | Iterable[str] = (),
    patient_list: str | os.PathLike | None = None,
    studies: str | Iterable[str] = (),
    modalities: str | Iterable[str] = (),
    all_patients: bool = False,
    dry_run: bool = False,
    timeout: float = TIMEOUT_SECONDS,
) -> list[Path]:
    """Copy series from a DICOMweb archive to `folder`/PATIENT/STUDY/SERIES, and return the series' folders.

    A series appears only when it is whole, and a second call fetches only what is missing. The credentials are
    LOWMEM_ARCHIVE_USER and LOWMEM_ARCHIVE_PASSWORD, or LOWMEM_ARCHIVE_TOKEN, in the environment.

    Args:
        url: The address of the service, such as `https://pacs.example.org/dicom-web`.
        folder: Where the series go.
        patients: Exact patient IDs, all of whose studies are fetched.
        patient_list: A file with more of them: one on each line, or CSV with a column PatientID.
        studies: The UIDs of further studies.
        modalities: Fetch only series of these modalities, such as `["CT", "RTSTRUCT"]`.
        all_patients: Fetch every study of the archive, in place of the patients and studies above.
        dry_run: Return the folders that the series would have, but fetch nothing.
        timeout: The seconds for which the archive may be silent.

    Raises:
        LowmemError: At the end, if a patient or a study was not found, or a series could not be fetched.
    """
    folder, uids = Path(folder), [checked_uid(uid) for uid in _texts(studies)]
    ids = _patient_ids([*_texts(patients), *([] if patient_list is None else read_patient_list(Path(patient_list)))])
    wanted = {_MODALITY_OF.get(word, word) for text in _texts(modalities) for word in re.findall(r"\w+", text.upper())}
    if all_patients == bool(ids or uids):
        raise LowmemError(
            "Choose either --patients, --patient-list or --studies, or the whole archive with --all-patients."
        )
    with Connection(url, timeout) as connection:
        catalogue = Catalogue(connection)
        faults: list[str] = []
        chosen = catalogue.studies() if all_patients else _named_studies(catalogue, ids, uids, faults)
        folders = {_folder_of(folder, series): series for series in _series_of(catalogue, chosen, wanted, faults)}
        if not folders and not faults:
            raise LowmemError("The archive has no series that matches.")
        if folders and not dry_run:
            folder.mkdir(parents=True, exist_ok=True)
            for path, series in with_progress(folders.items(), len(folders), "Fetching series"):
                try:
                    fetch_series(connection, series, catalogue.instances(series), path)
                except (ArchiveError, DiskError):
                    raise
                except LowmemError as error:
                    _note(faults, f"{path} could not be fetched. {error}")
    if faults:
        counts = f"{len(folders)} series found, {len(faults)} fault(s)"
        raise LowmemError(f"The cohort is incomplete ({counts}). The first fault: {faults[0]}")
    return list(folders)


def _texts(given: str | Iterable[str]) -> list[str]:
    return [str(text).strip() for text in ([given] if isinstance(given, str) else given)]


def _patient_ids(texts: list[str]) -> list[str]:
    for text in texts:
        if not text or set(text) & set("*?"):
            raise LowmemError(f"The patient ID {text!r} is empty or has a wildcard. Give each ID in full.")
    return list(dict.fromkeys(unicodedata.normalize("NFC", text) for text in texts))


def _note(faults: list[str], fault: str) -> None:
    logger.error("%s", fault)
    faults.append(fault)


def _named_studies(catalogue: Catalogue, patients: list[str], uids: list[str], faults: list[str]) -> list[Study]:
    questions = [*((patient, None) for patient in patients), *((None, uid) for uid in uids)]
    found: dict[str, Study] = {}
    for patient, uid in with_progress(questions, len(questions), "Looking up studies"):
        if not (studies := catalogue.studies(patient, uid)):
            missing = f"study {uid}." if uid else f"patient {patient!r}. Case and leading zeros count."
            _note(faults, f"The archive has no {missing}")
        found |= {study.uid: study for study in studies}
    return list(found.values())


def _series_of(catalogue: Catalogue, studies: list[Study], modalities: set[str], faults: list[str]) -> list[Series]:
    found: list[Series] = []
    for study in with_progress(studies, len(studies), "Listing series"):
        try:
            found += catalogue.series(study)
        except ArchiveError:
            raise
        except LowmemError as error:
            _note(faults, f"The study {study.uid!r} of {study.patient!r} cannot be listed. {error}")
    for modality in sorted(modalities):
        having = {series.study.patient for series in found if series.modality == modality}
        if lacking := sorted({repr(study.patient) for study in studies if study.patient not in having}):
            logger.warning("These patients have no %s series: %s.", modality, list_text(lacking))
    return [series for series in found if not modalities or series.modality in modalities]


def _folder_of(root: Path, series: Series) -> Path:
    """Nothing that the archive says is trusted as a name. Hashes keep apart what would then look alike."""
    study, patient = series.study, _plain(series.study.patient, _LONGEST_ID)
    if not patient or patient != study.patient or PureWindowsPath(patient).is_reserved():
        patient += f"_{_digest(study.patient)}"
    study_name = "_".join(filter(None, [_plain(study.date, 10), _digest(study.uid)]))
    series_name = "_".join(filter(None, [_plain(series.modality, 16), _plain(series.number, 12), _digest(series.uid)]))
    return root / patient / study_name / series_name


def _plain(text: str, length: int) -> str:
    return re.sub(r"[^\w-]", "_", text)[:length]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]


def fetch_series(
    connection: Connection, series: Series, uids: list[str], folder: Path, download: Download = download
) -> None:
    """A series that lacks its last slices looks whole, so the files wait in a hidden folder, which no search enters."""
    waiting = folder.with_name(f".{folder.name}.partial")
    remove_abandoned(waiting)
    missing = {f"{uid}.dcm": uid for uid in uids if not (folder / f"{uid}.dcm").is_file()}
    patients = set()
    for name, uid in with_progress(missing.items(), len(missing), f"Fetching {folder}"):
        if not (waiting / name).is_file():
            patients.add(download(connection, series, uid, waiting / name))
    for path in list(waiting.glob("*.dcm")):
        if path.name not in missing:  # The archive has withdrawn it since an earlier try.
            path.unlink()
    if folder.is_dir():  # The series has grown.
        for name in missing:
            replace_patiently(waiting / name, folder / name)
        if waiting.is_dir() and not any(waiting.iterdir()):
            waiting.rmdir()
    else:
        replace_patiently(waiting, folder)
    if others := patients - {series.study.patient}:
        logger.warning("%s holds files of the patient %r, not %r.", folder, min(others), series.study.patient)
    if extra := {path.stem for path in folder.glob("*.dcm")} - set(uids):
        logger.warning("%s holds %d file(s) that the archive does not list. They are kept.", folder, len(extra))
