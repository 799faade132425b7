"""From a name or a model file, and flags, to a `Model`."""

import codecs
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.model import Model
from lowmem.models.network import network_class
from lowmem.models.settings import AUTO, AUTOMATIC, Layer, merge, nearest, parse_layer
from lowmem.models.values import read_yaml

logger = logging.getLogger(__name__)

_BUILTIN = Path(__file__).parent / "builtin"
_SUFFIXES = (".yaml", ".yml")
_DEFAULT_BASE = "segmentation"
# As new names these would serve the `segmentation` network under the name of something else.
_OTHER_STOCK_MODELS = (
    "deepedit",
    "deepgrow_2d",
    "deepgrow_3d",
    "localization_spine",
    "localization_vertebra",
    "segmentation_vertebra",
    "sw_fastedit",
)


def model_name(name_or_file: str) -> str:
    return Path(name_or_file).stem if name_or_file.lower().endswith(_SUFFIXES) else name_or_file


def known_models(app_dir: Path) -> dict[str, Path]:
    """The built-in models and the files in the app's `models` folder, which come first, by name."""
    files = [*sorted(_BUILTIN.iterdir()), *sorted((app_dir / "models").glob("[!.]*"))]
    return {file.stem: file for file in files if file.suffix.lower() in _SUFFIXES}


def load_model(name_or_file: str | Path, settings: Mapping[str, Any] | None = None, app_dir: str | Path = ".") -> Model:
    """Describe a model. No network is built and nothing is downloaded.

    Args:
        name_or_file: a built-in name, the name of a file in `app_dir/models`, the path of a model
            file, or a new name, which extends `segmentation`.
        settings: settings that override the model's own. Text is read as on the command line.
        app_dir: the folder whose `model` subfolder holds the published weights.
    """
    name_or_file, app_dir = str(name_or_file), Path(app_dir).absolute()
    name = model_name(name_or_file)
    flags = parse_layer(settings or {}, f"Model {name!r}", Path.cwd())
    known = known_models(app_dir)
    file = _find_file(name_or_file, app_dir) if name != name_or_file else known.get(name)

    is_builtin = file is not None and file.parent == _BUILTIN
    own: Layer = {}
    if file is None:
        _check_new_name(name, list(known), flags)
        inherited = _inherit(_DEFAULT_BASE, name)
    elif is_builtin:
        _, inherited = _read_model_file(file)
    else:
        base, own = _read_model_file(file)
        if base is not None:
            inherited = _inherit(str(base), str(file))
        else:  # whoever names a network has made it for a window and a spacing
            inherited = dict.fromkeys(AUTOMATIC, AUTO) if merge(own, flags).get("network", AUTO) == AUTO else {}

    model = Model(name, app_dir / "model", inherited, merge(own, flags), is_builtin, requested={})
    weights = model.configured.weights
    if weights and not weights.is_file() and not model.published_path.is_file():
        raise LowmemError(f"Model {name!r}: 'weights' names {weights}, which is not a file.")
    network_class(model.training_settings().network)
    return model


def _find_file(given: str, app_dir: Path) -> Path:
    for file in (Path(given).expanduser(), app_dir / "models" / given):
        if file.is_file():
            return file.absolute()
    raise LowmemError(f"There is no model file {Path(given).absolute()}.")


def _check_new_name(name: str, known: list[str], flags: Layer) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise LowmemError(f"{name!r} is neither a .yaml file nor a name made of letters, digits, '_' and '-'.")
    if "labels" in flags:
        return
    advice = f"The models here are: {', '.join(known)}. To make a new one of this name, state its 'labels'."
    if name in _OTHER_STOCK_MODELS:
        raise LowmemError(f"The stock model {name!r} is not built in. {advice}")
    if "spacing" not in flags and (guess := nearest(name, known, cutoff=0.85)):
        raise LowmemError(f"There is no model {name!r}; did you mean {guess!r}? {advice}")


def _inherit(base: str, source: str) -> Layer:
    builtin = {file.stem: file for file in _BUILTIN.glob("*.yaml")}
    if base not in builtin:
        raise LowmemError(f"{source}: extends cannot be {base!r}. The built-in models are: {', '.join(builtin)}.")
    _, layer = _read_model_file(builtin[base])
    return {name: value for name, value in layer.items() if name not in ("description", "modality", "pretrained_file")}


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


def _read_model_file(file: Path) -> tuple[Any, Layer]:
    """What the file extends, and its own settings."""
    try:
        content = read_yaml(_with_plain_spaces(_text_of(file)))
    except (OSError, ValueError) as error:
        raise LowmemError(f"{file} is not readable YAML: {error}") from error
    if not isinstance(content, dict):
        raise LowmemError(f"{file} must hold settings, one on a line, such as 'labels: [liver, spleen]'.")
    base = content.pop("extends", None)
    return base, parse_layer(content, str(file), file.parent, other_names=["extends"])
