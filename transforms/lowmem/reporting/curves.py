"""Keep the curves of a run in a file of their own, and draw them as HTML for the report and the status page."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from markupsafe import Markup
from pydantic import BaseModel

from lowmem.reporting.history import Epoch
from lowmem.reporting.pages import css_colour, page_template
from lowmem.utils.atomic import atomic_write

LOSS, DICE, LEARNING_RATE = "Training loss", "Held-out Dice", "Learning rate"
CHART_STYLE = Path(__file__).with_name("charts.css")  # a page that shows the charts has to include this
_FILE = "curves.json"
_MOST_POINTS = 400
_MOST_LABEL_CURVES = 16


class Curves(BaseModel):
    """These are a run's epochs so far. The names of the fields are stored keys."""

    format: Literal[1] = 1
    class_numbers: dict[str, int] = {}  # by label, which gives each its colour
    epochs: list[Epoch] = []


@dataclass(frozen=True)
class _Line:
    name: str
    points: Sequence[tuple[int, float]]  # (step, value)
    colour: str = "currentColor"


def write_curves(folder: Path, curves: Curves) -> None:
    with atomic_write(folder / _FILE) as file:
        file.write(curves.model_dump_json().encode())


def read_curves(folder: Path | None) -> Curves:
    """Return the curves in a run's folder. They are empty if the file is missing, damaged or of a later version."""
    try:
        return Curves.model_validate_json((folder / _FILE).read_bytes()) if folder else Curves()
    except (OSError, ValueError):
        return Curves()


def charts_html(curves: Curves, titles: Sequence[str] = (LOSS, DICE, LEARNING_RATE)) -> Markup:
    """Draw those of the charts that have a point. The HTML has no script and no `style`, and escapes all names."""
    lines = _lines(curves)
    charts = {title: _chart(lines[title], curves.epochs[-1].step) for title in titles if lines[title]}
    return Markup(_template().render(charts=charts))


def _lines(curves: Curves) -> Mapping[str, list[_Line]]:
    epochs, labels = curves.epochs, curves.class_numbers
    by_label = [
        _Line(label, [(each.step, each.by_label[label]) for each in epochs if label in each.by_label], css_colour(n))
        for label, n in (labels.items() if len(labels) <= _MOST_LABEL_CURVES else ())
    ]
    mean = _Line("mean of the labels", [(each.step, each.dice) for each in epochs if each.dice is not None])
    lines = {
        LOSS: [_Line("loss", [(each.step, each.loss) for each in epochs])],
        DICE: [*by_label, mean] if len(by_label) != 1 else by_label,  # the mean of one label would hide its line
        LEARNING_RATE: [_Line("rate", [(each.step, each.learning_rate) for each in epochs])],
    }
    return {title: [line for line in each if line.points] for title, each in lines.items()}


def _chart(lines: Sequence[_Line], last_step: int) -> dict[str, Any]:
    """Place the lines and about four (height, text) ticks, in per cent of the plotting area from its top left."""
    values = [value for line in lines for _, value in line.points]
    rough = (max(values) - min(values) or abs(max(values)) or 1) / 4
    decade = 10 ** math.floor(math.log10(rough))
    unit = next(n * decade for n in (1, 2, 5, 10) if n * decade >= rough)
    low = math.floor(min(values) / unit)
    high = max(math.ceil(max(values) / unit), low + 1)

    def height(value: float) -> float:
        return round(100 * (high - value / unit) / (high - low), 1)

    def placed(line: _Line) -> list[tuple[float, float]]:
        """The newest point comes first, so that thinning keeps it."""
        thinned = line.points[:: -math.ceil(len(line.points) / _MOST_POINTS)]
        return [(round(100 * step / last_step, 2), height(value)) for step, value in thinned]

    return {
        "last_step": last_step,
        "ticks": [(height(n * unit), f"{n * unit:.4g}") for n in range(low, high + 1)],
        "lines": [(line, placed(line)) for line in lines],
    }


@functools.cache
def _template() -> Any:
    return page_template(Path(__file__).with_name("charts.html"))
