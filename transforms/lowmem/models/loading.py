"""From a name or a model file, and flags, to a `Model`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import meta_checkpoint
from lowmem.models.files import (
    BUILTIN,
    WEIGHTS_SUFFIXES,
    builtin_files,
    find_file,
    find_weights,
    is_known_name,
    known_files,
    model_name,
    read_file,
)
from lowmem.models.model import Model
from lowmem.networks.arguments import typed_arguments
from lowmem.networks.build import is_plain_monai, network_class
from lowmem.settings.layers import Layer, merge, nearest, parse_layer, setting_name, with_default_input_mode
from lowmem.settings.schema import AUTO, AUTOMATIC, NAMES

_DEFAULT_BASE = "segmentation"
_STOCK_SUFFIXES = {"deepedit": "_dynunet", "deepedit_unetr": "_unetr"}  # which the stock app adds to a model's name
_NOT_INHERITED = ("description", "modality", "pretrained_file", "pretrained_sha256")
WITHOUT_CLICKS = "_seg"  # after the name of a model with clicks for its labels


def load_model(
    name_or_file: str | Path,
    settings: Mapping[str, Any] | None = None,
    app_dir: str | Path = ".",
    *,
    weights: str | Path | None = None,
) -> Model:
    """Describe a model. No network is built and nothing is downloaded.

    Args:
        name_or_file: a built-in name, the name of a file in `app_dir/models`, the path of a model
            file or of weights that Train wrote, or a new name, which extends `segmentation`.
        settings: settings that override the model's own. Text is read as on the command line.
        app_dir: the folder whose `model` subfolder holds the published weights.
        weights: as in `Model.with_weights`. They also give the labels of a model file that states none.
    """
    name_or_file, app_dir = str(name_or_file), Path(app_dir).absolute()
    name = model_name(name_or_file, app_dir)
    flags = parse_layer(dict(settings or {}), f"Model {name!r}", Path.cwd())
    if own_weights := find_weights(name_or_file, app_dir):
        model = _model_of_weights(own_weights, flags, app_dir)
        return model.with_weights(weights) if weights else model
    file = file_of(name_or_file, app_dir)

    is_builtin = file is not None and file.parent == BUILTIN
    own: Layer = {}
    file_name = ""
    if file is None:
        _check_new_name(name, app_dir, flags)
        inherited = _inherit(_DEFAULT_BASE, name)
    elif is_builtin:
        inherited = _builtin(file)
        if suffix := _STOCK_SUFFIXES.get(file.stem):
            file_name = f"deepedit{suffix}"
    else:
        base, own = _read_model_file(file)
        if base is not None:
            base = str(base).strip().lower()
            inherited, file_name = _inherit(base, str(file)), _moved_weights(name, base, app_dir)
        else:  # whoever names a network has made it for a window and a spacing
            inherited = dict.fromkeys(AUTOMATIC, AUTO) if merge(own, flags).get("network", AUTO) == AUTO else {}

    model = Model(name, app_dir / "model", inherited, merge(own, flags), is_builtin, {}, file_name)
    model = _with_typed_arguments(replace(model, is_new_name=file is None))
    model = model.with_weights(weights) if weights else model
    _check(model)
    return model


def _model_of_weights(file: Path, flags: Layer, app_dir: Path) -> Model:
    trained = dict(meta_checkpoint(file).trained)
    if not trained:
        raise LowmemError(
            f"{file} holds weights but no settings, so its labels, network and spacing are unknown. Name the model "
            f"that they belong to, as in '--model segmentation --weights {file.name}', or describe them in a model "
            f"file with 'weights: {file.name}'."
        )
    if flags.get("weights") not in (None, file):
        raise LowmemError(f"{file} is a model with weights of its own, so 'weights' cannot be {flags['weights']}.")
    if not is_plain_monai(trained.get("network", {})):  # only the user may name other code
        trained.pop("network", None)
    model = _with_typed_arguments(Model(file.stem, app_dir / "model", trained, flags, False, {})).with_weights(file)
    if model.chosen_weights:  # a server has them until Train publishes better ones
        model = replace(model, stated=model.stated | {"weights": file})
    _check(model)
    return model


def file_of(name_or_file: str, app_dir: Path) -> Path | None:
    """None for a new name."""
    file = find_file(name_or_file, app_dir)
    if file is None and name_or_file == f"deepedit{WITHOUT_CLICKS}":
        file = BUILTIN / "deepedit.yaml"
    return None if file and file.parent == BUILTIN and _is_trained_as_new_name(name_or_file, app_dir) else file


def _is_trained_as_new_name(name: str, app_dir: Path) -> bool:
    """Whether Train has published weights under this name before it was a built-in one. They keep their meaning."""
    with suppress(LowmemError, OSError):
        weights = None if name == _DEFAULT_BASE else meta_checkpoint(app_dir / "model" / f"{name}.pt")
        if weights and (trained := weights.trained) and not weights.is_of_builtin:
            if name == "segmentation_spleen":  # which is shown its scans in the usual way too
                own = _builtin(BUILTIN / f"{name}.yaml")
                return all(trained.get(key) != own[key] for key in ("intensity", "roi_size")) and (
                    trained.get("network", {}).get("_target_") != own["network"]["_target_"]
                )
            return with_default_input_mode({}).items() <= trained.items()
    return False


def _moved_weights(name: str, base: str, app_dir: Path) -> str:
    """The name under which the stock app has published a user's own DeepEdit, if there are no other weights."""
    stock, folder = name + _STOCK_SUFFIXES.get(base, ""), app_dir / "model"
    return stock if (folder / f"{stock}.pt").is_file() and not (folder / f"{name}.pt").is_file() else ""


def no_model(pipeline: str, stages: object) -> LowmemError:
    return LowmemError(f"{pipeline} is a pipeline, which can only segment. Name one of its stages instead: {stages}.")


def _with_typed_arguments(model: Model) -> Model:
    """Only what the user states. A network that weights record is built exactly as it was trained."""
    if not isinstance(network := model.stated.get("network"), dict):
        return model
    cls = network_class({"_target_": model.configured.network["_target_"]})
    return replace(model, stated=model.stated | {"network": typed_arguments(network, cls)})


def _check(model: Model) -> None:
    weights, settings = model.configured.weights, model.training_settings()
    if weights and not weights.is_file() and not model.published_path.is_file():
        raise LowmemError(f"Model {model.name!r}: 'weights' names {weights}, which is not a file.")
    network_class(settings.network)
    left = [name for name in model.automatic if name in ("spacing", "roi_size", "network")]
    if left and (settings.is_resized or settings.axes != "ras"):
        raise LowmemError(
            f"Model {model.name!r}: Train chooses {left[0]} only for windows along R, A and S. "
            "State 'network', 'spacing' and 'roi_size', or extend a built-in model."
        )
    if settings.resize and settings.is_cropped:
        raise LowmemError(f"Model {model.name!r}: clicks={settings.clicks} resizes a 'crop'. Leave out 'resize'.")


def _check_new_name(name: str, app_dir: Path, flags: Layer) -> None:
    known = list(known_files(app_dir))
    is_described = {"labels", "spacing", "weights"} & set(flags) or is_known_name(name, app_dir)
    if name.lower().endswith(WEIGHTS_SUFFIXES) and (Path(name).name != name or not is_described):
        raise LowmemError(f"There is no weights file {Path(name).absolute()}.")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise LowmemError(f"{name!r} is neither a .yaml file nor a name made of letters, digits, '_' and '-'.")
    if name not in known and not {"labels", "spacing"} & set(flags) and (guess := nearest(name, known, cutoff=0.85)):
        raise LowmemError(
            f"There is no model {name!r}; did you mean {guess!r}? The models here are: {', '.join(known)}. "
            "To make a new one of this name, state its 'labels'."
        )


def _builtin(file: Path) -> Layer:
    base, own = _read_model_file(file)
    return merge(_inherit(base, str(file)) if base else {}, own)


def _inherit(base: str, source: str) -> Layer:
    builtin = {name: file for name, file in builtin_files().items() if not name.endswith("_pipeline")}
    if base not in builtin:
        raise LowmemError(f"{source}: extends cannot be {base!r}. The built-in models are: {', '.join(builtin)}.")
    return {name: value for name, value in _builtin(builtin[base]).items() if name not in _NOT_INHERITED}


def _read_model_file(file: Path) -> tuple[Any, Layer]:
    """What the file extends, and its own settings. One that is left empty is not stated, but for `clicks`."""
    content = read_file(file)
    if "stages" in content:
        raise no_model(file.stem, content["stages"])
    base = content.pop("extends", None)
    optional = set(NAMES) - {"clicks"}  # `clicks: null` turns off those of the model that it extends
    stated = {key: value for key, value in content.items() if value is not None or setting_name(key) not in optional}
    return base, parse_layer(stated, str(file), file.parent, other_names=["extends"])
