"""Find model files and read them."""

import codecs
import logging
import re
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.values import read_yaml

logger = logging.getLogger(__name__)

BUILTIN = Path(__file__).parent / "builtin"
_SUFFIXES = (".yaml", ".yml")


def model_name(name_or_file: str) -> str:
    return Path(name_or_file).stem if name_or_file.lower().endswith(_SUFFIXES) else name_or_file


def builtin_files() -> dict[str, Path]:
    """By name, with the server's default first."""
    files = sorted(BUILTIN.glob("*.yaml"), key=lambda file: (not file.stem.startswith("segmentation"), file.stem))
    return {file.stem: file for file in files}


def known_files(app_dir: Path) -> dict[str, Path]:
    """Of models and pipelines, by name: the built-in ones and those in the app's `models` folder, which prevail."""
    files = sorted((app_dir / "models").glob("[!.]*"))
    return builtin_files() | {file.stem: file for file in files if file.suffix.lower() in _SUFFIXES}


def find_file(name_or_file: str, app_dir: Path) -> Path | None:
    """None for a name that no file has."""
    if model_name(name_or_file) == name_or_file:
        return known_files(app_dir).get(name_or_file)
    for file in (Path(name_or_file).expanduser(), app_dir / "models" / name_or_file):
        if file.is_file():
            return file.absolute()
    raise LowmemError(f"There is no model file {Path(name_or_file).absolute()}.")


def read_file(file: Path) -> dict[Any, Any]:
    try:
        content = read_yaml(_with_plain_spaces(_text_of(file)))
    except (OSError, ValueError) as error:
        raise LowmemError(f"{file} is not readable YAML: {error}") from error
    if not isinstance(content, dict):
        raise LowmemError(f"{file} must hold settings, one on a line, such as 'labels: [liver, spleen]'.")
    return content


def _text_of(file: Path) -> str:
    """In any of the encodings that Notepad offers. Its "ANSI" is taken to be the Western one."""
    content = file.read_bytes()
    try:
        return content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        logger.warning("%s is not UTF-8, and is read as Windows-1252. If its names look wrong, save it as UTF-8.", file)
        return content.decode("cp1252")


def _with_plain_spaces(text: str) -> str:
    """Notepad indents with tabs, and text that is pasted from a page brings no-break spaces. YAML knows neither."""
    return re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(8), text.replace("\u00a0", " "))
