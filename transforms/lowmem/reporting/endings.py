"""Say how a run stands or has ended, also when its trainer was killed and could not say so in the report."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from markupsafe import Markup

from lowmem.errors import DiskError
from lowmem.utils.atomic import atomic_write

_RESUMES = "The next Train can go on from its last saved step."
_FINISHED = {
    "max_epochs": "Finished: it has done all its epochs.",
    "max_minutes": "Finished: the time of 'max_minutes' was up.",
    "early_stop_patience": "Finished early: the held-out Dice had stopped rising.",
}
_CUT_SHORT = {
    "stopped": "Stopped before its end.",
    "interrupted": "Interrupted: the trainer or its server was ended, or the computer went down.",
}
_ENDING = re.compile(r'<p id="ending".*?</p>', re.DOTALL)


def ending_text(stats: Mapping[str, Any]) -> str:
    """Return a sentence or two on the run that has these stats, which are not empty."""
    stage = stats.get("stage", "")
    if stage == "done":
        return _FINISHED.get(stats.get("ended_by", ""), "Finished.")
    if stage == "failed":
        return f"Failed: {stats.get('error', 'no reason is known.')}"
    if stage in _CUT_SHORT:
        return f"{_CUT_SHORT[stage]} {_RESUMES}" if stats.get("epoch") else _CUT_SHORT[stage]
    return "Still running."


def ending_html(stats: Mapping[str, Any], written: str = "") -> Markup:
    """Return the report's paragraph. A file can outlive a run, so it says of a running one when it was `written`."""
    stage, text = stats.get("stage"), ending_text(stats)
    if written and stage not in ("done", "failed", *_CUT_SHORT):
        text = f"Still running when this was written, at {written}."
    kind = "warning" if stage in ("failed", *_CUT_SHORT) else "plain"
    return Markup('<p id="ending" class="{}"><strong>{}</strong></p>').format(kind, text)


def report_with_ending(report: Path, stats: Mapping[str, Any]) -> str:
    """Return the HTML of `report`, with the ending that `stats` give. A report of an earlier release stays as it is."""
    return _ENDING.sub(lambda _: ending_html(stats), report.read_text(encoding="utf-8", errors="replace"), count=1)


def write_ending(report: Path, stats: Mapping[str, Any]) -> None:
    """Put the ending into the file of a killed run, if it has come far enough to have one."""
    with suppress(OSError, DiskError):
        page = report_with_ending(report, stats)
        with atomic_write(report) as file:
            file.write(page.encode(errors="replace"))
