"""Load the templates of the HTML pages."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from lowmem.utils.colours import class_colour


def page_template(path: Path, **filters: Callable[[Any], str]) -> jinja2.Template:
    """Load a template with these filters, `base64` and `colour`. Escaping is on, so names stay text whatever they hold.

    It can import `legend.html` and include `charts.css`.
    """
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"base64": lambda content: base64.b64encode(content).decode(), "colour": css_colour, **filters}
    return pages.from_string(path.read_text(encoding="utf-8"))


def css_colour(class_number: int) -> str:
    return "rgb({},{},{})".format(*class_colour(class_number))
