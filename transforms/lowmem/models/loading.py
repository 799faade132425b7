"""Make a `Model` from a built-in name, a new name, a model file or a weights file, and the user's settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models import files
from lowmem.models.checkpoint import meta_checkpoint
from lowmem.models.foreign import ForeignModel
from lowmem.models.imported import ImportedModel
from lowmem.models.importers import totalsegmentator
from lowmem.models.importers.registry import find_foreign
from lowmem.models.model import Model
from lowmem.models.sam import SamModel
from lowmem.models.trust import is_safe_network
from lowmem.networks.arguments import typed_arguments
from lowmem.networks.build import network_class
from lowmem.preprocessing.conflicts import check_preprocessing
from lowmem.settings import sam
from lowmem.settings.layers import Layer, merge, nearest, parse_layer, setting_name, with_default_input_mode
from lowmem.settings.recipes import channel_recipes
from lowmem.settings.schema import AUTO, AUTOMATIC, NAMES

_DEFAULT_BASE = "segmentation"
_STOCK_SUFFIXES = {"deepedit": "_dynunet", "deepedit_unetr": "_unetr"}  # The stock app adds them to the name.
_NOT_INHERITED = ("description", "modality", "pretrained_file", "pretrained_sha256")
WITHOUT_CLICKS = "_seg"  # After the name of a model that takes clicks, this names the same model without them.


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
            file or of weights that Train wrote, a TotalSegmentator task, the path of an nnU-Net model, a
            bundle or an Auto3DSeg model, `sam_2d`, `sam_3d`, or a new name, which extends `segmentation`.
        settings: settings that override the model's own. Text is read as on the command line.
        app_dir: the folder whose `model` subfolder holds the published weights.
        weights: a file to use in place of the published weights. It also gives the labels if nothing else does.
    """
    name_or_file, app_dir = str(name_or_file), Path(app_dir).absolute()
    if prompted := _sam_model(name_or_file, settings or {}, app_dir):
        return prompted.with_weights(weights) if weights else prompted
    foreign = foreign_model(name_or_file, app_dir, has_labels="labels" in (settings or {}))
    name = foreign.name if foreign else files.model_name(name_or_file, app_dir)
    flags = parse_layer(dict(settings or {}), f"Model {name!r}", Path.cwd())
    if foreign:
        model: Model = _imported(name, foreign, name_or_file, flags, app_dir)
        # A command uses the checkpoint that it is given, whatever is published.
        weights = weights or files.find_weights(name_or_file, app_dir)
        return _checked(model.with_weights(weights) if weights else model)
    if weights_file := files.find_weights(name_or_file, app_dir):
        model = _from_weights_file(weights_file, flags, app_dir)
        return model.with_weights(weights) if weights else model
    model = _with_typed_arguments(_from_model_file(name, file_of(name_or_file, app_dir), flags, app_dir))
    return _checked(model.with_weights(weights) if weights else model)


def is_sam(name_or_file: str, app_dir: Path) -> bool:
    return _sam_base(name_or_file, app_dir) is not None


def _sam_base(name_or_file: str, app_dir: Path) -> str | None:
    """Return the name of SAM 2 that is given, or that the model's file extends. A model of the user's comes first."""
    if file := files.find_file(name_or_file, app_dir):
        base = str(files.read_file(file).get("extends")).strip().lower()
        return base if base in sam.MODELS else None
    return name_or_file if name_or_file in sam.MODELS and not files.is_known_name(name_or_file, app_dir) else None


def _sam_model(name_or_file: str, settings: Mapping[str, Any], app_dir: Path) -> SamModel | None:
    if not (base := _sam_base(name_or_file, app_dir)):
        return None
    name, file = files.model_name(name_or_file, app_dir), files.find_file(name_or_file, app_dir)
    flags = parse_layer(dict(settings), f"Model {name!r}", Path.cwd())
    return SamModel.of(name, base, merge(_read_model_file(file)[1] if file else {}, flags), app_dir)


def foreign_model(name_or_path: str, app_dir: Path, has_labels: bool = False) -> ForeignModel | None:
    """Return the model of another program that is named, unless one of the user's own has that name."""
    is_name = Path(name_or_path).name == name_or_path
    if files.find_file(name_or_path, app_dir) or (is_name and _is_trained_as_new_name(name_or_path, app_dir)):
        return None
    with suppress(LowmemError, OSError):
        if (weights := files.find_weights(name_or_path, app_dir)) and meta_checkpoint(weights).trained:
            return None
    if is_name and has_labels and Path(name_or_path).is_dir():  # It is a new name. The folder would be ./NAME.
        return totalsegmentator.find(name_or_path, app_dir)
    return find_foreign(name_or_path, app_dir)


def name_of(name_or_path: str, app_dir: Path) -> str:
    """Return the name under which a model is served, and its weights are published."""
    foreign = foreign_model(name_or_path, app_dir)
    return foreign.name if foreign else files.model_name(name_or_path, app_dir)


def _imported(name: str, foreign: ForeignModel, source: str, stated: Layer, app_dir: Path) -> ImportedModel:
    path = Path(source).expanduser()
    # The working folder may change, and may have a folder that merely has the model's name.
    is_path = path.exists() and find_foreign(str(path.absolute()), app_dir) is not None
    find_again = partial(find_foreign, str(path.absolute()) if is_path else source, app_dir)
    return ImportedModel(
        name, app_dir / "model", foreign.defaults, stated, False, {}, foreign=foreign, find_again=find_again
    )


def _from_model_file(name: str, file: Path | None, flags: Layer, app_dir: Path) -> Model:
    """Sort a model's settings into those that it inherits and those that the user states. A new name has no file."""
    model = Model(name, app_dir / "model", inherited={}, stated=flags, is_builtin=False, requested={})
    if file is None:
        _check_new_name(name, app_dir, flags)
        return replace(model, inherited=_inherited_from(_DEFAULT_BASE, name), is_new_name=True)
    if file.parent == files.BUILTIN:
        file_name = f"deepedit{_STOCK_SUFFIXES[file.stem]}" if file.stem in _STOCK_SUFFIXES else ""
        return replace(model, inherited=_builtin_layer(file), is_builtin=True, file_name=file_name)
    base, in_file = _read_model_file(file)
    model = replace(model, stated=merge(in_file, flags))
    if base is not None and base.lower() not in files.builtin_files():
        beside = file.parent / Path(base).expanduser()
        for source in (str(beside), base):
            if foreign := find_foreign(source, app_dir):
                return _imported(name, foreign, source, model.stated, app_dir)
        if Path(base).name != base:
            raise LowmemError(f"{file}: 'extends' names {beside}, where there is no nnU-Net model or bundle.")
    if base is not None:
        base = base.lower()
        return replace(model, inherited=_inherited_from(base, str(file)), file_name=_stock_stem(name, base, app_dir))
    # Train chooses what the file leaves out, unless it names a network, which is made for one patch and spacing.
    names_network = model.stated.get("network", AUTO) != AUTO
    return model if names_network else replace(model, inherited=dict.fromkeys(AUTOMATIC, AUTO))


def _from_weights_file(file: Path, flags: Layer, app_dir: Path) -> Model:
    """Make a model that inherits the settings which Train stored in `file`."""
    trained = dict(meta_checkpoint(file).trained)
    if not trained:
        raise LowmemError(
            f"{file} holds weights but no settings, so its labels, network and spacing are unknown. Name the model "
            f"that they belong to, as in '--model segmentation --weights {file.name}', or describe them in a model "
            f"file with 'weights: {file.name}'."
        )
    if flags.get("weights") not in (None, file):
        raise LowmemError(f"{file} is a model with weights of its own, so 'weights' cannot be {flags['weights']}.")
    if not is_safe_network(trained.get("network", {})):  # Only the user may name other code.
        trained.pop("network", None)
    model = Model(
        file.stem,
        app_dir / "model",
        inherited=meta_checkpoint(file).run_defaults | trained,
        stated=flags,
        is_builtin=False,
        requested={},
    )
    model = _with_typed_arguments(model).with_weights(file)
    if model.chosen_weights:  # A server drops chosen weights, and serves these until Train publishes better ones.
        model = replace(model, stated=model.stated | {"weights": file})
    return _checked(model)


def file_of(name_or_file: str, app_dir: Path) -> Path | None:
    """Return the file that describes a model or a pipeline, or None for a new name."""
    file = files.find_file(name_or_file, app_dir)
    if file is None and name_or_file == f"deepedit{WITHOUT_CLICKS}":
        file = files.BUILTIN / "deepedit.yaml"
    return None if file and file.parent == files.BUILTIN and _is_trained_as_new_name(name_or_file, app_dir) else file


def _is_trained_as_new_name(name: str, app_dir: Path) -> bool:
    """Return whether the user trained a model of this name under a release in which the name was not built in.

    Such weights must not get the settings of the built-in model. Their input mode is the default one. So is that of
    the built-in `segmentation_spleen`, which is therefore told apart by its intensity, patch size and network.
    """
    with suppress(LowmemError, OSError):
        weights = None if name == _DEFAULT_BASE else meta_checkpoint(app_dir / "model" / f"{name}.pt")
        if weights and (trained := weights.trained) and not (weights.is_of_builtin or weights.origin):
            if name == "segmentation_spleen":
                builtin = _builtin_layer(files.BUILTIN / f"{name}.yaml")
                is_other_network = trained.get("network", {}).get("_target_") != builtin["network"]["_target_"]
                return is_other_network and all(trained.get(key) != builtin[key] for key in ("intensity", "roi_size"))
            return with_default_input_mode({}).items() <= trained.items()
    return False


def _stock_stem(name: str, base: str, app_dir: Path) -> str:
    """Return the stem under which the stock app has saved a user's own DeepEdit, if the model has no other weights."""
    stock, folder = name + _STOCK_SUFFIXES.get(base, ""), app_dir / "model"
    return stock if (folder / f"{stock}.pt").is_file() and not (folder / f"{name}.pt").is_file() else ""


def pipeline_is_no_model(pipeline: str, stages: object) -> LowmemError:
    return LowmemError(f"{pipeline} is a pipeline, which can only segment. Name one of its stages instead: {stages}.")


def _with_typed_arguments(model: Model) -> Model:
    """Unquote the network arguments that the user states. Those that weights store stay as they were trained."""
    if not isinstance(network := model.stated.get("network"), dict):
        return model
    cls = network_class({"_target_": model.configured.network["_target_"]})
    return replace(model, stated=model.stated | {"network": typed_arguments(network, cls)})


def _checked(model: Model) -> Model:
    """Refuse settings that are each valid, but cannot work together or on this machine."""
    weights, settings = model.configured.weights, model.training_settings()
    if weights and not weights.is_file() and not model.published_path.is_file():
        raise LowmemError(f"Model {model.name!r}: 'weights' names {weights}, which is not a file.")
    network_class(settings.network)
    check_preprocessing(settings)
    if isinstance(model, ImportedModel):
        model.check()
    if len(recipes := channel_recipes(settings.intensity, 1)) > 1 and len(recipes) != settings.channels:
        raise LowmemError(
            f"Model {model.name!r}: 'intensity' has {len(recipes)} recipes for {settings.channels} channel(s). "
            f"Give one recipe, or set network.in_channels={len(recipes)}."
        )
    automatic = [name for name in model.automatic if name in ("spacing", "roi_size", "network")]
    if automatic and not settings.can_be_automatic:
        raise LowmemError(
            f"Model {model.name!r}: Train chooses {automatic[0]} only for patches along R, A and S. "
            "State 'network', 'spacing' and 'roi_size', or extend a built-in model."
        )
    if settings.activation == "sigmoid" and settings.clicks != "none":
        raise LowmemError(f"Model {model.name!r}: a model with activation=sigmoid cannot take clicks. Leave out one.")
    if settings.resize and settings.is_cropped:
        raise LowmemError(f"Model {model.name!r}: clicks={settings.clicks} resizes a 'crop'. Leave out 'resize'.")
    return model


def _check_new_name(name: str, app_dir: Path, flags: Layer) -> None:
    known = list(files.known_files(app_dir))
    tasks = [] if files.is_known_name(name, app_dir) else [*totalsegmentator.names(), *sam.MODELS]
    is_described = {"labels", "spacing", "weights"} & set(flags) or files.is_known_name(name, app_dir)
    if name.lower().endswith(files.WEIGHTS_SUFFIXES) and (Path(name).name != name or not is_described):
        raise LowmemError(f"There is no weights file {Path(name).absolute()}.")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise LowmemError(f"{name!r} is neither a .yaml file nor a name made of letters, digits, '_' and '-'.")
    if (
        name not in known
        and not {"labels", "spacing"} & set(flags)
        and (guess := nearest(name, [*known, *tasks], cutoff=0.85))
    ):
        raise LowmemError(
            f"There is no model {name!r}; did you mean {guess!r}? The models here are: {', '.join(known)}. "
            "'lowmem models' lists those that can be imported. To make a new one of this name, state its 'labels'."
        )


def _builtin_layer(file: Path) -> Layer:
    base, in_file = _read_model_file(file)
    return merge(_inherited_from(base, str(file)) if base else {}, in_file)


def _inherited_from(base: str, source: str) -> Layer:
    builtin = {name: file for name, file in files.builtin_files().items() if not name.endswith("_pipeline")}
    if base not in builtin:
        raise LowmemError(
            f"{source}: extends cannot be {base!r}. Give a TotalSegmentator task, the path of an nnU-Net model or a "
            f"bundle, or a built-in model. The built-in models are: {', '.join(builtin)}."
        )
    return {name: value for name, value in _builtin_layer(builtin[base]).items() if name not in _NOT_INHERITED}


def _read_model_file(file: Path) -> tuple[str | None, Layer]:
    """Return the model that a file extends, and the settings that it states. An empty value states nothing."""
    content = files.read_file(file)
    if "stages" in content:
        raise pipeline_is_no_model(file.stem, content["stages"])
    base = None if (extends := content.pop("extends", None)) is None else str(extends).strip()
    optional = set(NAMES) - {"clicks"}  # But `clicks: null` turns off the clicks of the model that it extends.
    stated = {key: value for key, value in content.items() if value is not None or setting_name(key) not in optional}
    return base, parse_layer(stated, str(file), file.parent, other_names=["extends"])
