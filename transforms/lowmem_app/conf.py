"""From `--conf` flags to models."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lowmem import LowmemError, load_model
from lowmem.inference.uncertainty import MOST_SAMPLES
from lowmem.models.checkpoint import meta_checkpoint
from lowmem.models.files import BUILTIN, builtin_files, known_files, model_name
from lowmem.models.loading import WITHOUT_CLICKS, file_of
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline, pipeline_file
from lowmem.settings.layers import Layer, merge, nearest, parse_layer, setting_name
from lowmem.settings.schema import INPUT_MODE, TRAINED

logger = logging.getLogger(__name__)

# Flags of the stock app for things that this one does not have.
_IDLE_FLAGS = ("auth_token", "heuristic_planner", "spatial_size", "target_spacing", "zoo_repo", "zoo_source")
_DEEPEDIT, _UNETR = "deepedit", "deepedit_unetr"
_DEEPEDIT_NETWORKS = {"dynunet": _DEEPEDIT, "unetr": _UNETR}  # what the stock flag `network` chooses


class Flags(BaseModel):
    """Those that concern the app, and no single model."""

    skip_trainers: bool = False
    scribbles: bool = True
    epistemic_enabled: bool = False
    epistemic_samples: int = 5
    skip_strategies: bool = False
    skip_scoring: bool = False
    sam2: bool = False
    bundles: str = ""


_APP_FLAGS = ("models", "server_mode", *Flags.model_fields)


def flags_from_conf(conf: Mapping[str, str]) -> Flags:
    try:
        flags = Flags.model_validate({setting_name(key): value for key, value in conf.items()})
    except ValidationError as error:
        fault = error.errors()[0]
        advice = "give true or false" if fault["type"].startswith("bool") else fault["msg"]
        raise LowmemError(f"--conf: {fault['loc'][0]} cannot be {fault['input']!r}: {advice}.") from error
    if flags.epistemic_enabled and not 2 <= flags.epistemic_samples <= MOST_SAMPLES:
        raise LowmemError(f"--conf: epistemic_samples cannot be {flags.epistemic_samples}: give 2 to {MOST_SAMPLES}.")
    if flags.sam2:
        logger.warning("--conf sam2: this app does not serve SAM2. Use the stock radiology app for it.")
    if flags.bundles:
        logger.warning(
            "--conf bundles: this app does not serve bundles, so there is no %s. Describe a bundle's network and "
            "weights in a model file, or use the stock radiology app.",
            flags.bundles,
        )
    return flags


def models_from_conf(conf: Mapping[str, str], app_dir: Path) -> dict[str, Model]:
    sources = _sources(_listed(conf, app_dir), app_dir)
    shared: dict[str, str] = {}
    own: dict[str, dict[str, str]] = {name: {} for name in sources}
    for key, value in conf.items():
        flag = setting_name(key)
        owners = [name for name in sources if flag.startswith(f"{setting_name(name)}.")]
        if owners:
            owner = max(owners, key=len)
            own[owner][flag[len(owner) + 1 :]] = value
        elif flag == "network" and value in _DEEPEDIT_NETWORKS:
            if sources.get(_DEEPEDIT) == _DEEPEDIT and file_of(_DEEPEDIT, app_dir) == BUILTIN / "deepedit.yaml":
                sources[_DEEPEDIT] = _DEEPEDIT_NETWORKS[value]
            else:
                logger.warning("--conf network %s has no effect: it is for the built-in deepedit.", value)
        elif flag in _IDLE_FLAGS:
            logger.warning("--conf %s is accepted, but has no effect in this app.", key)
        elif "." in flag and not flag.startswith("network."):
            name = key.partition(".")[0]
            raise LowmemError(
                f"--conf {key}: {name!r} is not in --conf models. The nearest one is {nearest(name, sources)!r}."
            )
        elif flag not in _APP_FLAGS:
            shared[key] = value

    for_all = parse_layer(shared, "--conf", Path.cwd(), other_names=_APP_FLAGS + _IDLE_FLAGS)
    models = {}
    for name, source in sources.items():
        kept = _kept_beside_segmentation(source, for_all, app_dir) if "segmentation" in sources else []
        if kept:
            logger.info("%s keeps its own %s. To change that, use --conf %s.%s.", name, ", ".join(kept), name, kept[0])
        flags = {key: value for key, value in for_all.items() if key not in kept}
        model = load_model(source, merge(flags, parse_layer(own[name], f"--conf {name}", Path.cwd())), app_dir)
        models[name] = replace(model.without_chosen_weights(), name=name, file_name=model.stem)
    return models


def pipelines_of(conf: Mapping[str, str], models: Mapping[str, Model], app_dir: Path) -> dict[str, Pipeline]:
    """Those that are listed and, as in the stock app, the built-in ones whose stages are all served."""
    pipelines = {}
    for source in [*builtin_files(), *_listed(conf, app_dir)]:
        file, name = pipeline_file(source, app_dir), model_name(source, app_dir)
        if file and name not in models and all(model_name(stage, app_dir) in models for stage in file.stages):
            pipelines[name] = Pipeline.of(name, file, lambda stage: models[model_name(stage, app_dir)])
    return pipelines


def _kept_beside_segmentation(source: str, flags: Layer, app_dir: Path) -> list[str]:
    """The `flags` for all that pass a built-in model by, since they would take the meaning from its stock weights.

    In the stock app, too, `labels` is for `segmentation` alone. But no model loses labels that it has learnt.
    """
    file = file_of(source, app_dir)
    if file is None or file.parent != BUILTIN or source == "segmentation":
        return []
    own = {"labels"} if source == "segmentation_spleen" else {*TRAINED, *INPUT_MODE}
    with suppress(LowmemError, OSError):
        learnt = meta_checkpoint(app_dir / "model" / f"{source}.pt").trained.get("labels", ())
        own -= {"labels"} if list(learnt) == list(flags.get("labels", ())) else set()
    return [key for key in flags if key in own]


def _listed(conf: Mapping[str, str], app_dir: Path) -> list[str]:
    """`all` has one network for DeepEdit, as in the stock app."""
    items = filter(None, map(str.strip, conf.get("models", "segmentation").split(",")))
    every = [name for name, file in known_files(app_dir).items() if file != BUILTIN / f"{_UNETR}.yaml"]
    return [source for item in items for source in (every if item == "all" else [item])]


def _sources(listed: list[str], app_dir: Path) -> dict[str, str]:
    """The name or file of each model, by its name. A pipeline stands for its stages."""
    stages = []
    for item in _by_name(listed, app_dir).values():
        if item == f"{_DEEPEDIT}{WITHOUT_CLICKS}" and file_of(item, app_dir) == BUILTIN / "deepedit.yaml":
            item = _DEEPEDIT
        stages += file.stages if (file := pipeline_file(item, app_dir)) else [item]
    if not stages:
        raise LowmemError(f"--conf models is empty. Choose from: {', '.join(known_files(app_dir))}.")
    return _by_name(stages, app_dir)


def _by_name(sources: list[str], app_dir: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for source in sources:
        name = model_name(source, app_dir)
        if named.setdefault(name, source) != source:
            raise LowmemError(f"--conf models: {named[name]} and {source} are both called {name!r}. Rename one.")
    return named
