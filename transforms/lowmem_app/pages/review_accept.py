"""Store a model's mask as a scan's label, as Submit does, once the user has agreed to all that this would do."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from lowmem import LowmemError
from lowmem.cache.keys import digest, file_signature
from lowmem.data.case import Case
from lowmem.data.mask_reading import named_values
from lowmem.data.submissions import submitted_names
from lowmem.review.acceptance import doubts
from lowmem.settings.schema import RunSettings
from lowmem.utils.backups import BACKUPS
from lowmem.utils.text import list_text
from lowmem.volumes.labels import class_named, is_anatomy
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.pages.review_views import ACCEPTED, View

logger = logging.getLogger(__name__)

_one_at_a_time = threading.Lock()


def accept(app: Any, view: View, agreed: str, user: str, learners: Mapping[str, RunSettings]) -> dict[str, Any]:
    """Store the view's mask, or return questions with the key that says yes to them, which is to come back as `agreed`.

    The key covers the label that would be replaced, so the user is asked again if that has changed meanwhile.
    """
    if not (view.mask and (proposal := view.proposal)):
        raise LowmemError("Only a model's mask can be accepted. Run a model first.")
    studies, questions = app.datastore(), doubts(view.mask, proposal.maker, learners)
    # A label may have come from elsewhere a moment ago.
    if is_local := isinstance(studies, Studies):
        studies.catalog.sync_all_entries()
    elif series := view.scan.volume.series:
        studies.index.refresh_study(series.study)
    with _one_at_a_time, studies.catalog.editing() if is_local else nullcontext():
        scan_id = require_unchanged(view, studies)
        old, kept, lost = (_label_in_folder if is_local else _label_in_archive)(view, studies, scan_id)
        if old:
            besides = f" Only that one has {list_text(lost)}." if lost else ""
            questions.insert(0, f"This scan has a label already. The mask replaces it. The old one {kept}.{besides}")
        key = digest(ascii([view.key, questions, old]))
        if questions and agreed != key:
            return {"questions": questions, "key": key}
        info = proposal.info | {ACCEPTED: proposal.info[ACCEPTED] | {"user": user}}
        label_id = studies.save_label(scan_id, str(proposal.file.path), FINAL, info)
    logger.info("The mask of %s is accepted in review as the label of %s.", info["model"], scan_id)
    return {"warnings": app.on_save_label(scan_id, label_id).get("warnings", [])}


def require_unchanged(view: View, studies: Any) -> str:
    """Return the id that the view's scan has now, and refuse if its files are no longer those that are shown."""
    scan = studies.require(view.scan_id)
    if not view.scan.is_still(scan.path):
        raise HTTPException(409, f"{view.scan_id} has changed since this page opened it. Reload the page.")
    return scan.id


def _label_in_folder(view: View, studies: Any, scan_id: str) -> tuple[str, str, list[str]]:
    """Return a text that changes with the scan's label, if it has one, where that would stay, and what is lost."""
    if not (uri := studies.get_label_uri(scan_id, FINAL)):
        return "", "", []
    case = Case(scan_id, view.scan.volume.path, Path(uri), submitted_names(studies.get_label_info(scan_id, FINAL)))
    kept = "stays in its folder, unused" if case.label.is_dir() else f"is kept in the folder {BACKUPS} of the studies"
    return file_signature(case.label), kept, _names_lost(view, lambda: case)


def _label_in_archive(view: View, studies: Any, scan_id: str) -> tuple[str, str, list[str]]:
    uids = " ".join(label.uid for label in studies.index.labels_of(scan_id))
    return uids, "stays in the archive", _names_lost(view, lambda: studies.case_of(scan_id, [])) if uids else []


def _names_lost(view: View, case: Callable[[], Case]) -> list[str]:
    """Return the structures that a label names and that the view's mask does not cover."""
    names: list[str] = []
    with suppress(LowmemError):  # A damaged label can be replaced too.
        names = [name for name, _ in named_values(case(), view.scan.volume)]
    return [name for name in names if is_anatomy(name) and not class_named(name, view.mask.names if view.mask else ())]
