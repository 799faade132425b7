"""Keep what the viewer shows: one version of a scan, perhaps with one version of a mask.

The page names a view by its key. So it accepts the mask that it shows, whatever is run or submitted meanwhile.
"""

import shutil
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from lowmem.cache.keys import hash_files
from lowmem.cache.store import Cache
from lowmem.data.case import Case
from lowmem.data.submissions import CHECKSUM, submitted_names
from lowmem.review.acceptance import is_flattened, label_info
from lowmem.review.mask import ShownMask
from lowmem.review.scan import ShownScan
from lowmem.settings.schema import RunSettings
from lowmem.volumes.files import open_label
from lowmem.volumes.names import extension_of
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.tasks.infer import PAINTED_NOTE
from lowmem_app.utils.temp_files import unused_temp_path

ACCEPTED = "accepted_in_review"  # the key in a label's info that says which model's mask it is
_MOST_VIEWS = 200
_FLATTENED = (
    "The model's labels may overlap, and in this mask the later ones cover the earlier, so it cannot be accepted. "
    "Run the model here, which gives each label whole."
)
_UNRECORDED = "No record says which model has made this very file, so it cannot be accepted. Run a model here."


class MaskCopy:
    """This copy of a mask's file is the page's own. It is deleted once no view and no request refers to it."""

    def __init__(self, source: Path, title: str) -> None:
        (folder := unused_temp_path()).mkdir(mode=0o700)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.title = title
        self.path = Path(shutil.copyfile(source, folder / f"mask{extension_of(source)}"))


@dataclass(frozen=True)
class Proposal:
    """A proposal is a model's mask that may become the label, with the `info` that would be stored."""

    file: MaskCopy
    maker: RunSettings
    info: dict[str, Any]


@dataclass(frozen=True)
class View:
    scan_id: str
    scan: ShownScan
    mask: ShownMask | None = None
    title: str = ""
    warnings: tuple[str, ...] = ()
    proposal: Proposal | None = None
    is_run: bool = False  # The page has run the model, so the mask is nowhere else.
    key: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)

    def description(self) -> dict[str, Any]:
        legend = self.mask.description() if self.mask else {"structures": [], "absent": [], "codes": {}}
        facts: dict[str, Any] = {"view": self.key, "title": self.title, "warnings": self.warnings}
        facts |= {"has_mask": bool(self.mask), "follows_model": bool(self.mask and not self.mask.has_names)}
        return facts | legend | {"may_accept": bool(self.proposal)}


class Views:
    """These are the views that were used last. Each takes a few kilobytes, and at most one file."""

    def __init__(self) -> None:
        self._views: OrderedDict[str, View] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, view: View) -> View:
        with self._lock:
            self._views[view.key] = view
            if len(self._views) > _MOST_VIEWS:
                self._views.popitem(last=False)
        return view

    def get(self, key: str) -> View:
        with self._lock:
            if key not in self._views:
                raise HTTPException(410, "The server no longer has what this page shows. Reload the page.")
            self._views.move_to_end(key)
            return self._views[key]

    def runs_on(self, shown: View) -> list[View]:
        """Return the page's Runs on this version of the scan, so that a reload loses none."""
        with self._lock:
            runs = [view for view in self._views.values() if view.is_run and view.scan_id == shown.scan_id]
        return [view for view in runs if view.scan.signature == shown.scan.signature]


def open_cache(settings: RunSettings) -> Cache:
    return Cache(settings.cache_dir, settings.cache_limit)


def with_label(view: View, studies: Any, tag: str, model: str, settings: RunSettings) -> View:
    """Return a view of the scan with a stored label as it is, whose values are read as Train reads them."""
    path, info = stored_label(studies, view.scan_id, tag)
    case = Case(view.scan_id, view.scan.volume.path, path)
    warnings = [] if tag == FINAL else [_UNRECORDED]
    if tag == FINAL and isinstance(studies, ArchiveStudies):
        case = studies.case_of(view.scan_id, warnings)
    elif tag == FINAL:
        folder = studies.folder if isinstance(studies, Studies) else None
        case = replace(case, names=submitted_names(info), studies=folder, record={"info": info})
    with open_cache(settings) as cache:
        mask = ShownMask.open(case, view.scan, settings, cache)
    if mask.found and not mask.has_names:
        warnings.append(f"{path.name} does not name its structures, so they are named as Train reads them for {model}.")
    warnings += mask.truth.notes
    return View(view.scan_id, view.scan, mask, label_title(tag, info), tuple(warnings))


def with_models_mask(
    view: View, file: MaskCopy, model: str, reply: Mapping[str, Any], maker: RunSettings, is_run: bool = False
) -> View:
    """Return a view of the scan with a mask that may be accepted. `reply` is that of the Run that has written it."""
    names = submitted_names({"params": reply})
    with open_cache(maker) as cache:
        mask = ShownMask.open(Case(view.scan_id, view.scan.volume.path, file.path, names), view.scan, maker, cache)
    notes = [note.replace(str(file.path), "The mask") for note in mask.truth.notes if mask.found]
    warnings, header = [*reply.get("warnings", ()), *notes], open_label(file.path)
    if not mask.found:
        warnings.append(f"{model} has found none of its structures in this scan.")
    if is_flattened(mask, header, maker) or (PAINTED_NOTE in warnings and len(mask.found) > 1):
        return View(view.scan_id, view.scan, mask, file.title, (_FLATTENED, *warnings))
    origin = {"model": model, "weights": reply.get("weights"), "warnings": warnings}
    proposal = Proposal(file, maker, {"label_info": label_info(header, names), "model": model, ACCEPTED: origin})
    return View(view.scan_id, view.scan, mask, file.title, tuple(warnings), proposal, is_run)


def recorded_prediction(studies: Any, scan_id: str, tag: str) -> tuple[MaskCopy, dict[str, Any]] | None:
    """Copy a stored prediction, if its record has the reply of a Run and is that of the very bytes that were copied."""
    path, info = stored_label(studies, scan_id, tag)
    if tag == FINAL or not (CHECKSUM in info and "model" in info and submitted_names({"params": info.get("params")})):
        return None
    copy = MaskCopy(path, label_title(tag, info))
    return (copy, info) if hash_files([copy.path]) == info[CHECKSUM] else None


def stored_label(studies: Any, scan_id: str, tag: str) -> tuple[Path, dict[str, Any]]:
    if not (uri := studies.get_label_uri(scan_id, tag)):
        raise HTTPException(404, f"The scan {scan_id!r} has no label with the tag {tag!r} any more.")
    return Path(uri), studies.get_label_info(scan_id, tag)


def label_title(tag: str, info: Mapping[str, Any]) -> str:
    if tag == FINAL:
        return f"Label, accepted from {info.get('model')}" if ACCEPTED in info else "Label"
    kind = "Stored prediction" if tag == "original" else f"Stored mask {tag!r}"
    return f"{kind} of {info['model']}" if "model" in info else kind
