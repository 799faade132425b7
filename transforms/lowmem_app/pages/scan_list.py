"""Say which scans are labelled, skipped or refused, and why. The page shows a few dozen of them at a time."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.header_checks import HeaderChecks
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.datastore.submit_warnings import WILL_BE_SKIPPED
from lowmem_app.routes.run_records import runs
from lowmem_app.routes.subprocesses import our_trainers, task_list
from lowmem_app.routes.task_logs import TaskLog

STATES = LABELLED, UNLABELLED, SKIPPED, REFUSED = ("labelled", "unlabelled", "skipped", "refused")
WITH_NOTES = "with notes"
_PAGE_ROWS = 25


class Row(NamedTuple):
    """A file that is left out has no `id` and no `name`. Its note names it."""

    id: str
    name: str
    state: str
    notes: list[str]


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    number: int
    pages: int
    matches: int
    counts: Counter[str]
    unchecked: int  # The headers of this many scans have yet to be read.
    fault: str


class ScanList:
    """The list is made from memory, so it neither reads a file nor waits for an archive."""

    def __init__(self, app: Any) -> None:
        self._studies, self._checks = app.datastore(), None
        if isinstance(self._studies, Studies):
            self._checks = HeaderChecks(self._studies.catalog, app.label_check, is_busy=runs.unfinished)

    def page(self, state: str, search: str, number: int) -> Page:
        rows, unchecked, fault = self._all()
        counts, words = Counter(row.state for row in rows), _folded(search).split()
        rows = [row for row in rows if state in ("", row.state) or (state == WITH_NOTES and row.notes)]
        if words:
            texts = (_folded(" ".join([row.id, row.name, *row.notes])) for row in rows)
            rows = [row for row, text in zip(rows, texts, strict=True) if all(word in text for word in words)]
        rows.sort(key=lambda row: (row.state not in (REFUSED, SKIPPED), row.name.casefold()))
        pages = max(math.ceil(len(rows) / _PAGE_ROWS), 1)
        number = min(max(number, 1), pages)
        return Page(rows[(number - 1) * _PAGE_ROWS :][:_PAGE_ROWS], number, pages, len(rows), counts, unchecked, fault)

    def _all(self) -> tuple[list[Row], int, str]:
        if isinstance(self._studies, ArchiveStudies):
            return list(self._in_archive()), 0, self._studies.index.fault
        if self._checks is None:
            return [], 0, "The scans of this kind of datastore cannot be listed here."
        catalog, remarks, rows, unchecked = self._studies.catalog, self._remarks(), [], 0
        for name, scan in catalog.scans.copy().items():
            label, check = scan.record["labels"].get(FINAL), self._checks.of(scan)
            state, notes = LABELLED if label else UNLABELLED, list(check.warnings if check else ())
            unchecked += check is None
            if check and check.error:
                state, notes = REFUSED, [check.error]
            elif any(note.startswith(WILL_BE_SKIPPED) for note in notes):
                state = SKIPPED
            if not label:
                notes += _prediction_warnings(scan.record)
            own = [each for key in {name, scan.id} for each in remarks.get(key, ())]
            rows.append(
                _with_remarks(Row(scan.id, scan.id, state, notes), own, label["info"].get("ts") if label else 0)
            )
        self._checks.start(has_unchecked=unchecked > 0)
        rows += [Row("", "", REFUSED, [reason]) for reason in catalog.left_out()]
        fault = "" if catalog.is_present() else f"The studies folder {catalog.folder} is gone. Connect its drive."
        return rows, unchecked, fault

    def _in_archive(self) -> Iterator[Row]:
        remarks = self._remarks()
        for scan in self._studies.overview():
            state = LABELLED if scan.is_labelled else REFUSED if scan.fault else UNLABELLED
            row = Row(scan.id, scan.name, state, [scan.fault] if scan.fault else [])
            yield _with_remarks(row, remarks.get(scan.id, []) + remarks.get(scan.name, []), labelled_at=0)

    def _remarks(self) -> dict[str, list["_Remark"]]:
        """Return what each model's last Train, last batch and last Run have said of each scan."""
        remarks = defaultdict(list)
        for model, trainer in our_trainers().items():
            for scan, remark in _train_remarks(model, trainer.stats()):
                remarks[scan].append(remark)
        for model, task in {str(task["request"].get("model")): task for task in task_list("batch_infer")}.items():
            skipped = log.skipped.copy() if isinstance(log := task.get("details"), TaskLog) else {}
            for scan, reason in skipped.items():
                remarks[scan].append(_Remark(f"The last batch of {model} skipped it. {reason}"))
        for run in {(run.scan, run.model): run for run in reversed(runs.recent()) if run.state != "stopped"}.values():
            texts = [f"The last Run of {run.model} failed. {run.error}"] if run.error else run.warnings
            remarks[run.scan] += [_Remark(text) for text in texts]
        return remarks


class _Remark(NamedTuple):
    text: str
    is_skip: bool = False
    time: float = math.inf  # It does not hold for a label that is newer than this.


def _train_remarks(model: str, stats: dict[str, Any]) -> Iterator[tuple[str, _Remark]]:
    start = stats.get("start_ts", 0)
    for scan, reason in stats.get("skipped", {}).items():
        yield scan, _Remark(f"The last Train of {model} skipped it. {reason}", True, start)
    for each in stats.get("doubtful_labels", ()):
        text = (
            f"The model {model} disagrees with the label {each['label']} (Dice {each['dice']:.2f}). Check that label."
        )
        yield each["case"], _Remark(text, False, start)


def _with_remarks(row: Row, remarks: list[_Remark], labelled_at: Any) -> Row:
    if not remarks:
        return row
    remarks = [each for each in remarks if not (isinstance(labelled_at, int | float) and labelled_at > each.time)]
    state = SKIPPED if row.state == LABELLED and any(each.is_skip for each in remarks) else row.state
    new = [
        each.text for each in remarks if not any(note.removeprefix(WILL_BE_SKIPPED) in each.text for note in row.notes)
    ]
    return row._replace(state=state, notes=[*row.notes, *dict.fromkeys(new)])


def _prediction_warnings(record: dict[str, Any]) -> list[str]:
    """Return the warnings that a batch has stored with its mask. A client can have put anything in that place."""
    match record["labels"].get("original"):
        case {"info": {"params": {"warnings": list(warnings)}}}:
            return [f"The stored prediction has a warning. {each}" for each in warnings]
    return []


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
