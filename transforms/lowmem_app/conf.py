"""Turn the server's `--conf` flags into models, pipelines and the app's own flags."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lowmem import LowmemError, load_model
from lowmem.inference.uncertainty import MOST_SAMPLES
from lowmem.models.checkpoint import meta_checkpoint
from lowmem.models.files import BUILTIN, builtin_files, find_weights, is_known_name, known_files, model_name
from lowmem.models.importers import bundle, totalsegmentator
from lowmem.models.loading import WITHOUT_CLICKS, file_of, foreign_model, is_sam, name_of
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline, pipeline_file
from lowmem.settings import sam
from lowmem.settings.layers import Layer, merge, nearest, parse_layer, setting_name
from lowmem.settings.schema import INPUT_MODE, TRAINED, ModelSettings, WeightsSettings

logger = logging.getLogger(__name__)

# These flags of the stock app concern features that this app does not have.
_NO_EFFECT_FLAGS = ("auth_token", "heuristic_planner", "spatial_size", "target_spacing", "zoo_repo", "zoo_source")
_DEEPEDIT, _UNETR = "deepedit", "deepedit_unetr"
_DEEPEDIT_NETWORKS = {"dynunet": _DEEPEDIT, "unetr": _UNETR}  # what the stock flag `network` chooses
# Beside other models, an imported one takes these only from its own flags, since they say what its weights mean.
_OF_AN_IMPORTED_MODEL = (*ModelSettings.model_fields, *WeightsSettings.model_fields, "ensemble", "merged")


class Flags(BaseModel):
    """These flags concern the whole app, and no single model."""

    skip_trainers: bool = False
    scribbles: bool = True
    epistemic_enabled: bool = False
    epistemic_samples: int = 5
    skip_strategies: bool = False
    skip_scoring: bool = False
    sam2: bool = False
    bundles: str = ""
    warning_dialog: bool = True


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
    return flags


def models_from_conf(conf: Mapping[str, str], app_dir: Path) -> dict[str, Model]:
    """Load the served models. A flag `MODEL.key` is for one of them, and a plain `key` is for all."""
    bundles = _bundles(conf, app_dir)
    listed, served = _listed_models(conf, app_dir), list(filter(None, bundles.values()))
    # Clients offer the first model, so the default one comes after those that the user has named.
    sources = _model_sources([*listed, *served] if "models" in conf else [*served, *listed], app_dir)
    if flags_from_conf(conf).sam2:
        sources |= {name: name for name in sam.MODELS if name not in sources}
    shared: dict[str, str] = {}
    per_model: dict[str, dict[str, str]] = {name: {} for name in sources}
    for key, value in conf.items():
        flag = setting_name(key)
        matching = [name for name in sources if flag.startswith(f"{setting_name(name)}.")]
        if matching:
            target = max(matching, key=len)
            per_model[target][flag[len(target) + 1 :]] = value
        elif any(flag.startswith(f"{setting_name(name)}.") for name in bundles):
            logger.warning("--conf %s has no effect, since that bundle is not served.", key)
        elif flag == "network" and value in _DEEPEDIT_NETWORKS:
            if sources.get(_DEEPEDIT) == _DEEPEDIT and file_of(_DEEPEDIT, app_dir) == BUILTIN / "deepedit.yaml":
                sources[_DEEPEDIT] = _DEEPEDIT_NETWORKS[value]
            else:
                logger.warning("--conf network %s has no effect: it is for the built-in deepedit.", value)
        elif flag in _NO_EFFECT_FLAGS:
            logger.warning("--conf %s is accepted, but has no effect in this app.", key)
        elif "." in flag and not flag.startswith("network."):
            name = key.partition(".")[0]
            advice = f"The nearest one is {nearest(name, sources)!r}."
            raise LowmemError(f"--conf {key}: {name!r} is not in --conf models. {advice}")
        elif flag not in _APP_FLAGS:
            shared[key] = value

    for_all = parse_layer(shared, "--conf", Path.cwd(), other_names=_APP_FLAGS + _NO_EFFECT_FLAGS)
    models, prompted = {}, [name for name, source in sources.items() if is_sam(source, app_dir)]
    for name, source in sources.items():
        is_imported = foreign_model(source, app_dir) is not None
        if name in prompted:
            kept = [key for key in for_all if key in _OF_AN_IMPORTED_MODEL and key != "labels"]
        elif is_imported and (len(sources) - len(prompted) > 1 or bundles):
            kept = [key for key in for_all if key in _OF_AN_IMPORTED_MODEL and key != "use_pretrained_model"]
        else:
            kept = _ignored_shared_flags(source, for_all, app_dir) if "segmentation" in sources else []
        if kept and name not in prompted:
            logger.info("%s keeps its own %s. To change that, use --conf %s.%s.", name, ", ".join(kept), name, kept[0])
        flags = {key: value for key, value in for_all.items() if key not in kept}
        model = load_model(source, merge(flags, parse_layer(per_model[name], f"--conf {name}", Path.cwd())), app_dir)
        models[name] = replace(model.without_chosen_weights(), name=name, file_name=model.stem)
    return models


def require_known_models(conf: Mapping[str, str], app_dir: Path) -> None:
    """Refuse a name that nothing describes. It would be served as a `segmentation` without weights."""
    for name, source in _model_sources(_listed_models(conf, app_dir), app_dir).items():
        flags = {setting_name(key).removeprefix(f"{setting_name(name)}.") for key in conf}
        if flags & {"labels", "spacing", "weights"} or is_known_name(source, app_dir) or is_sam(source, app_dir):
            continue
        if not (file_of(source, app_dir) or find_weights(source, app_dir) or foreign_model(source, app_dir)):
            guess = nearest(source, [*known_files(app_dir), *totalsegmentator.names(), *sam.MODELS], cutoff=0.75)
            raise LowmemError(
                f"There is no model {source!r}{f'; did you mean {guess!r}?' if guess else '.'} 'lowmem models' lists "
                f"those that can run. If you have trained it in another folder than {app_dir}, give that to --app. "
                "To make a new model of this name, add --set labels=NAME,NAME."
            )


def pipelines_of(conf: Mapping[str, str], models: Mapping[str, Model], app_dir: Path) -> dict[str, Pipeline]:
    """Return the listed pipelines and, as the stock app does, the built-in ones whose stages are all served."""
    pipelines = {}
    for source in [*builtin_files(), *_listed_models(conf, app_dir)]:
        file, name = pipeline_file(source, app_dir), _name(source, app_dir)
        if file and name not in models and all(_name(stage, app_dir) in models for stage in file.stages):
            pipelines[name] = Pipeline.of(name, file, lambda stage: models[_name(stage, app_dir)])
    return pipelines


def _ignored_shared_flags(source: str, flags: Layer, app_dir: Path) -> list[str]:
    """Name the shared `flags` that a built-in model ignores, since they would make its stock weights meaningless.

    In the stock app, too, `labels` is for `segmentation` alone. But a model that has learnt those labels takes them.
    """
    file = file_of(source, app_dir)
    if file is None or file.parent != BUILTIN or source == "segmentation":
        return []
    protected = {"labels"} if source == "segmentation_spleen" else {*TRAINED, *INPUT_MODE}
    with suppress(LowmemError, OSError):
        learnt = meta_checkpoint(app_dir / "model" / f"{source}.pt").trained.get("labels", ())
        if list(learnt) == list(flags.get("labels", ())):
            protected.discard("labels")
    return [key for key in flags if key in protected]


def _bundles(conf: Mapping[str, str], app_dir: Path) -> dict[str, str | None]:
    """Map each name in `--conf bundles` to its path, or to None after a warning if it cannot be served."""
    paths: dict[str, str | None] = {}
    for item in _items(conf.get("bundles", "")):
        path = Path(item).expanduser()
        if path.name == item and (not path.exists() or bundle.is_bundle(app_dir / "model" / item)):
            path = app_dir / "model" / item
        try:
            if bundle.find(str(path), app_dir) is None:
                advice = f"If it is in MONAI's model zoo, fetch it with: {bundle.download_command(path.absolute())}"
                raise LowmemError(f"There is no bundle in {path.absolute()}. {advice}")
            paths[load_model(path, app_dir=app_dir).name] = str(path)
        except LowmemError as error:
            logger.warning("--conf bundles: %s is not served. %s", item, error)
            paths[path.name] = None
    return paths


def _name(source: str, app_dir: Path) -> str:
    with suppress(LowmemError):  # A model that is missing or broken is reported when it is loaded.
        return name_of(source, app_dir)
    return model_name(source, app_dir)


def _items(listed: str | list[str]) -> list[str]:
    """Split a flag at its commas. `lowmem serve` gives a list instead."""
    return list(filter(None, map(str.strip, listed.split(",") if isinstance(listed, str) else listed)))


def _listed_models(conf: Mapping[str, str], app_dir: Path) -> list[str]:
    """Return the items of `--conf models`. As in the stock app, `all` includes only one of DeepEdit's networks."""
    items = _items(conf.get("models", "segmentation"))
    every = [name for name, file in known_files(app_dir).items() if file != BUILTIN / f"{_UNETR}.yaml"]
    return [source for item in items for source in (every if item == "all" else [item])]


def _model_sources(listed: list[str], app_dir: Path) -> dict[str, str]:
    """Map each model's name to the name or file that it is loaded from. A pipeline stands for its stages."""
    stages = []
    for item in _by_unique_name(listed, app_dir).values():
        if item == f"{_DEEPEDIT}{WITHOUT_CLICKS}" and file_of(item, app_dir) == BUILTIN / "deepedit.yaml":
            item = _DEEPEDIT
        stages += file.stages if (file := pipeline_file(item, app_dir)) else [item]
    if not stages:
        raise LowmemError(f"--conf models is empty. Choose from: {', '.join(known_files(app_dir))}.")
    return _by_unique_name(stages, app_dir)


def _by_unique_name(sources: list[str], app_dir: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for source in sources:
        name = _name(source, app_dir)
        if named.setdefault(name, source) != source:
            raise LowmemError(f"--conf models: {named[name]} and {source} are both called {name!r}. Rename one.")
    return named
