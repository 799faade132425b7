"""Store DICOM files in an archive."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from lowmem.archive.connection import TIMEOUT_SECONDS, ArchiveError, Connection
from lowmem.archive.local_files import LocalInstance, find_instances
from lowmem.archive.search import Catalogue
from lowmem.archive.transfer import upload
from lowmem.errors import LowmemError
from lowmem.utils.progress import with_progress
from lowmem.utils.text import list_text

logger = logging.getLogger(__name__)


def store_in_archive(
    url: str,
    paths: str | os.PathLike | Iterable[str | os.PathLike],
    *,
    all_objects: bool = False,
    dry_run: bool = False,
    timeout: float = TIMEOUT_SECONDS,
) -> list[Path]:
    """Send the SEG and RTSTRUCT files among `paths` to a DICOMweb archive, and return the files that it has stored.

    The credentials are LOWMEM_ARCHIVE_USER and LOWMEM_ARCHIVE_PASSWORD, or LOWMEM_ARCHIVE_TOKEN, in the environment.

    Args:
        url: The address of the service, such as `https://pacs.example.org/dicom-web`.
        paths: Files, or folders that are searched at any depth.
        all_objects: Also send scans and all other DICOM objects, and add studies that the archive does not hold.
        dry_run: Make all the checks and return the files, but send nothing.
        timeout: The seconds for which the archive may be silent.

    Raises:
        LowmemError: Before anything is sent, if a file is damaged or does not fit its study in the archive. At the end,
            if the archive has refused some files.
    """
    with Connection(url, timeout) as connection:
        instances = find_instances(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths), all_objects)
        catalogue = Catalogue(connection)
        check_studies(catalogue, instances, all_objects)
        if dry_run:
            return [instance.path for instance in instances]
        stored, failed = [], []
        for instance in with_progress(instances, len(instances), "Storing files"):
            try:
                store_instance(connection, catalogue, instance)
                stored.append(instance.path)
            except ArchiveError as error:
                raise ArchiveError(f"{error} {len(stored)} of {len(instances)} file(s) were stored before.") from None
            except LowmemError as error:
                logger.error("%s: %s", instance.path, error)
                failed.append(f"{instance.path}: {error}")
    if failed:
        raise LowmemError(f"{len(failed)} of {len(instances)} file(s) were not stored. The first is {failed[0]}")
    return stored


def store_instance(connection: Connection, catalogue: Catalogue, instance: LocalInstance) -> None:
    """Send an instance, and raise unless the archive has it afterwards."""
    if not upload(connection, instance) and not catalogue.holds(instance.study_uid, instance.series_uid, instance.uid):
        raise LowmemError("The archive neither confirms that it has stored it, nor lists it.")


def check_studies(catalogue: Catalogue, instances: list[LocalInstance], allows_new: bool) -> None:
    """Few archives let a user delete anything. Asking first also keeps the files from going to a mistyped address."""
    examples = {(instance.study_uid, instance.patient): instance.path for instance in reversed(instances)}
    unknown = []
    for (uid, patient), path in with_progress(examples.items(), len(examples), "Looking up studies"):
        studies = catalogue.studies(uid=uid)
        if studies and studies[0].patient != patient:
            raise LowmemError(
                f"{path} is of the patient {patient!r}, but the archive has its study under {studies[0].patient!r}. "
                "Nothing was sent."
            )
        if not studies:
            unknown.append(str(path))
    if unknown and not allows_new:
        raise LowmemError(
            f"The archive does not hold the studies of {list_text(sorted(unknown), 3)}, so nothing was sent. "
            "Check the URL, or add these studies with --all-objects."
        )
