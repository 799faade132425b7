"""Find model files and read them."""

import logging
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.settings.limits import LONGEST_TEXT
from lowmem.settings.yaml_reader import read_yaml

logger = logging.getLogger(__name__)

BUILTIN = Path(__file__).parent / "builtin"
_SUFFIXES = (".yaml", ".yml")
WEIGHTS_SUFFIXES = (".pt", ".pth")


def model_name(name_or_file: str, app_dir: Path = Path()) -> str:
    is_file = name_or_file.lower().endswith(_SUFFIXES) or find_weights(name_or_file, app_dir)
    return Path(name_or_file).stem if is_file else name_or_file


def find_weights(name_or_file: str, app_dir: Path) -> Path | None:
    """Find the weights file that is named in place of a model. A model whose own name ends in `.pt` comes first."""
    if not name_or_file.lower().endswith(WEIGHTS_SUFFIXES) or is_known_name(name_or_file, app_dir):
        return None
    places = (Path(name_or_file).expanduser(), app_dir / "models" / name_or_file, app_dir / "model" / name_or_file)
    return next((file.absolute() for file in places if file.is_file()), None)


def is_known_name(name: str, app_dir: Path) -> bool:
    """Return whether a model file or published weights have this name."""
    return name in known_files(app_dir) or (Path(name).name == name and (app_dir / "model" / f"{name}.pt").is_file())


def builtin_files() -> dict[str, Path]:
    """Map each built-in name to its file, with the server's default model first."""
    files = sorted(BUILTIN.glob("*.yaml"), key=lambda file: (not file.stem.startswith("segmentation"), file.stem))
    return {file.stem: file for file in files}


def known_files(app_dir: Path) -> dict[str, Path]:
    """Map the name of each model and pipeline to its file. One in the app's `models` folder hides a built-in one."""
    files = sorted((app_dir / "models").glob("[!.]*"))
    return builtin_files() | {file.stem: file for file in files if file.suffix.lower() in _SUFFIXES}


def find_file(name_or_file: str, app_dir: Path) -> Path | None:
    """Find a model file by its path, which must exist, or by its name. Return None for a name that has no file."""
    if not name_or_file.lower().endswith(_SUFFIXES):
        return known_files(app_dir).get(name_or_file)
    for file in (Path(name_or_file).expanduser(), app_dir / "models" / name_or_file):
        if file.is_file():
            return file.absolute()
    raise LowmemError(f"There is no model file {Path(name_or_file).absolute()}.")


def read_file(file: Path) -> dict[Any, Any]:
    """Read the unparsed keys and values in the file of a model or a pipeline."""
    try:
        content = _read_in_any_encoding(file)
    except (OSError, ValueError) as error:
        raise LowmemError(f"{file} is not readable YAML: {error}.") from error
    if not isinstance(content, dict):
        raise LowmemError(
            f"{file} must hold settings, one on a line and with a space after its colon, "
            "such as 'labels: [liver, spleen]'."
        )
    return content


def _read_in_any_encoding(file: Path) -> Any:
    with file.open("rb") as stream:
        content = stream.read(LONGEST_TEXT + 1)
    try:
        return read_yaml(content)
    except UnicodeDecodeError:  # YAML is UTF-8 or UTF-16, but Notepad may save a model file as "ANSI".
        logger.warning("%s is not UTF-8, and is read as Windows-1252. If its names look wrong, save it as UTF-8.", file)
        return read_yaml(content.decode("cp1252"))
