"""Read YAML as people type it, within the limits, and with errors that name the line."""

import re
from typing import Any

import yaml

from lowmem.settings import limits

_TAB_WIDTH = 8
_MOST_DIGITS = 50  # A longer row of digits is not a count, but perhaps a checksum.


def read_yaml(text: str | bytes) -> Any:
    """Parse `text` or raise ValueError, which is a UnicodeDecodeError for bytes not in UTF-8 or marked UTF-16."""
    if len(text) > limits.LONGEST_TEXT:
        raise ValueError(limits.TOO_LONG)
    try:
        loader = _Loader(text)
    except yaml.reader.ReaderError as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise error.__context__ from None
        raise ValueError(f"it holds the control character {error.character:#04x}. Save it as UTF-8 text") from error
    try:
        node = loader.get_single_node()
        limits.check_extent(node)
        return None if node is None else loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explained(error, loader.typed)) from error
    except (KeyError, AttributeError, TypeError, IndexError, OverflowError) as error:  # PyYAML's, for `!!bool maybe`
        raise ValueError(f"a value does not suit its tag ({error})") from error


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)  # This decodes all of it into `buffer`.
        self.typed = str(self.buffer).removeprefix("\ufeff").removesuffix("\0")
        # Notepad indents with tabs, and text that is pasted from a page brings no-break spaces. YAML knows neither.
        plain = self.typed.replace("\u00a0", " ")
        self.buffer = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(_TAB_WIDTH), plain) + "\0"
        self._depth = self._count = 0

    def peek(self, index: int = 0) -> str:
        """Show a tab as a space, since PyYAML allows none between tokens. A tab within a text is copied, and stays."""
        character = super().peek(index)
        return " " if character == "\t" else character

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._count = self._depth + 1, self._count + 1
        if self._depth > limits.DEEPEST_NESTING + 1 or self._count > limits.MOST_VALUES + 1:
            raise ValueError(limits.TOO_MANY if self._count > limits.MOST_VALUES else limits.TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        elif isinstance(node, yaml.ScalarNode) and not node.style:
            self._keep_lines_apart(node, index)
        return node

    def _keep_lines_apart(self, node: yaml.ScalarNode, index: Any) -> None:
        """Keep labels on separate lines apart. YAML would join those lines into one text, and so into one label."""
        lines = [line.strip() for line in self.buffer[node.start_mark.pointer : node.end_mark.pointer].splitlines()]
        if isinstance(index, int) and any(line.startswith("- ") for line in lines[1:]):
            raise yaml.MarkedYAMLError(None, None, "the items after it are not indented like it", node.start_mark)
        if isinstance(index, yaml.ScalarNode) and index.value == "labels" and len(lines) > 1 and "," not in node.value:
            node.value = ",".join(line.removeprefix("-") for line in lines)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """Read 010 as ten and 12:30 as text. YAML 1.1 would read them in base 8 and base 60."""
        if ":" in node.value or len(node.value) > _MOST_DIGITS:
            return node.value
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """Refuse a key that is given twice, of which PyYAML would silently keep the last."""
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
        seen.add(key.value)


def _explained(error: yaml.MarkedYAMLError, text: str) -> str:
    """Name the line at fault and, if it has one of the usual slips, say what would work."""
    lines = text.splitlines() or [""]
    is_unclosed = re.search("simple key|flow|quoted", error.context or "")
    mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    line, problem = lines[number], " ".join(filter(None, [error.context, error.problem]))
    near = "\n".join(lines[max(number - 1, 0) : number + 2])
    if re.search(r"(?m)^ *\t", near) and re.search(r"(?m)^ ", near):
        problem += f". Tabs and spaces are mixed, and a tab counts as {_TAB_WIDTH} spaces: indent with spaces only"
    elif line.startswith("\t"):
        problem += ". It is indented with a tab, and must line up with the other settings of its level"
    elif line.startswith("```"):
        problem += ". Delete the lines of backticks that were copied with the settings"
    elif slip := re.search(r"(?m)^\s*(\w+)\s*(?::(?=\S)|=)\s*(.{1,40})", near):
        problem += f". Write a colon and a space after a name, as in '{slip[1]}: {slip[2].strip()}'"
    elif "mapping values" in problem:
        problem += ". Check the indentation, and put a text that holds a colon in quotes"
    elif "escape" in problem:
        problem += ". Put a path with backslashes in single quotes"
    return f"line {number + 1} ({line.strip()[:60]!r}): {problem}"
