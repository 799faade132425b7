"""Read the manual's pages, and the source of the Slicer extension that they describe."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SLICER_EXTENSION = Path(sys.prefix) / "monailabel" / "plugins" / "slicer" / "MONAILabel"
CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return (DOCS / page).read_text(encoding="utf-8")


def prose(page):
    """Return the page without its code blocks."""
    return CODE_BLOCK.sub("", read(page))


def sections(page):
    """Return the text under each second-level heading, by that heading."""
    return dict(part.split("\n", 1) for part in prose(page).split("\n## ")[1:])


def rows(text, first_column):
    """Return the cells of each row, from every table in `text` whose first column has this title."""
    tables = re.findall(rf"^\| {first_column} \|.*\n\|[-|]+\n((?:\|.*\n?)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for table in tables for row in table.splitlines()]


def quoted(text):
    """Return everything that stands between backticks."""
    return re.findall(r"`([^`]+)`", text)
