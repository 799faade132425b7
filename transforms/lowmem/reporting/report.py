"""Write the report of a run as one HTML file, with no script and nothing to fetch."""

import functools
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from statistics import fmean

import jinja2

from lowmem.reporting.curves import Curves, charts_html
from lowmem.reporting.endings import ending_html
from lowmem.reporting.pages import page_template
from lowmem.reporting.stats import TrainingRecord
from lowmem.settings.schema import ModelSettings
from lowmem.utils.atomic import atomic_write
from lowmem.utils.progress import duration_text
from lowmem.utils.units import size_text

_UID = re.compile(r"(?<![\w./\\])\d+(?:\.\d+)+")  # but not as a part of a path


def write_report(
    path: Path, name: str, settings: ModelSettings, record: TrainingRecord, titles: Mapping[str, str]
) -> None:
    history, stats = record.history, record.as_stats()
    curves = Curves(class_numbers=settings.class_numbers, epochs=history.epochs)
    by_case = history.best.by_case if history.best else {}
    page = _template().render(
        name=name,
        history=history,
        titles=titles,
        titled=functools.partial(_with_titles, titles),
        stats=stats,
        ending=ending_html(stats, written=f"{datetime.now():%Y-%m-%d %H:%M}"),
        class_numbers=settings.class_numbers,
        charts=charts_html(curves),
        cases=sorted(
            (fmean(each.values()), case, min(each.items(), key=lambda item: item[1]))
            for case, each in by_case.items()
            if each
        ),
        values={label: [each[label] for each in by_case.values() if label in each] for label in settings.labels},
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))


def _with_titles(titles: Mapping[str, str], text: str) -> str:
    """Put the title before each case that a warning names by its UID."""
    return _UID.sub(lambda uid: f"{titles[uid[0]]} ({uid[0]})" if uid[0] in titles else uid[0], text)


@functools.cache
def _template() -> jinja2.Template:
    path = Path(__file__).with_name("report.html")
    return page_template(path, size=size_text, clock=duration_text, dice=lambda value: f"{value:.3f}")
