"""The pages fit together, and what they quote from the screen is really there."""

import ast
import re
from xml.etree import ElementTree

import pytest

from tests.docs.pages import CODE_BLOCK, DOCS, PAGES, ROOT, SLICER_EXTENSION, prose, quoted, read, rows


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def links(page):
    """Return the file and the anchor of each link and picture that points into the project."""
    targets = [link or picture for link, picture in re.findall(r'\]\(([^)]*)\)|<img src="([^"]*)"', prose(page))]
    local = [target.partition("#") for target in targets if not target.startswith("https://")]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in local]


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_every_link_anchor_and_picture_resolves(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    assert set(PAGES[1:]) - {path for path, _ in links(ROOT / "README.md")} == set()
    pictures = {*DOCS.rglob("*.png"), *DOCS.rglob("*.svg")}
    assert pictures - {path for page in PAGES for path, _ in links(page)} == set()


@each(sorted((DOCS / "how-to").glob("*.md")))
def test_a_how_to_opens_with_something_to_type(page):
    first = CODE_BLOCK.search(read(page))
    assert first["language"] in ("sh", "python", "yaml")
    assert read(page)[: first.start()].strip().count("\n") <= 2, "Only the title and one line may come before it."


def strings_in(source):
    """Return the file's string literals, apart from its docstrings, as one text."""
    nodes = list(ast.walk(ast.parse(source.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)


@pytest.mark.slow
def test_every_message_under_troubleshooting_is_in_the_source():
    files = [*(ROOT / "transforms").rglob("*.py"), ROOT / "run.py", SLICER_EXTENSION / "MONAILabel.py"]
    sources = [strings_in(file) for file in files]
    messages = [quoted(cell)[0] for cell, _ in rows(read("troubleshooting.md"), "Message") if cell.startswith("`")]
    assert len(messages) > 30
    found = [any(all(part in source for part in message.split("…")) for source in sources) for message in messages]
    assert [message for message, is_found in zip(messages, found, strict=True) if not is_found] == []


@each([DOCS / "tutorial.md", DOCS / "how-to" / "label-in-slicer.md", DOCS / "how-to" / "clicks-and-scribbles.md"])
def test_the_buttons_and_fields_have_the_names_that_slicer_shows(page):
    panel = ElementTree.parse(SLICER_EXTENSION / "Resources" / "UI" / "MONAILabel.ui")
    shown = {(text.text or "").removesuffix(":") for text in panel.iterfind(".//property[@name='text']/string")}
    named = set(re.findall(r"\*\*([A-Z][\w ]*)\*\*", prose(page)))  # a bold sentence has a full stop
    assert len(named) > 5
    assert named - shown == set()
