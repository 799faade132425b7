"""From `--conf` flags to models."""

import logging
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from lowmem import LowmemError, load_model
from lowmem.models.loading import known_models, model_name
from lowmem.models.model import Model
from lowmem.models.settings import merge, nearest, parse_layer, setting_name

logger = logging.getLogger(__name__)

_APP_FLAGS = ("models", "skip_trainers", "server_mode")
# Flags of the stock app for things that this one does not have.
_IDLE_FLAGS = (
    "auth_token",
    "bundles",
    "epistemic_enabled",
    "epistemic_samples",
    "heuristic_planner",
    "preload",
    "sam2",
    "scribbles",
    "skip_scoring",
    "skip_strategies",
    "spatial_size",
    "target_spacing",
    "zoo_repo",
    "zoo_source",
)
_DEEPEDIT_NETWORKS = ("dynunet", "unetr")  # what the stock flag `network` takes


def serves_trainers(conf: Mapping[str, str]) -> bool:
    value = {setting_name(key): value for key, value in conf.items()}.get("skip_trainers", "false")
    try:
        return not TypeAdapter(bool).validate_python(value)
    except ValidationError as error:
        raise LowmemError(f"--conf: skip_trainers cannot be {value!r}: give true or false.") from error


def models_from_conf(conf: Mapping[str, str], app_dir: Path) -> dict[str, Model]:
    sources = _sources(conf.get("models", "segmentation"), app_dir)
    shared: dict[str, str] = {}
    own: dict[str, dict[str, str]] = {name: {} for name in sources}
    for key, value in conf.items():
        flag = setting_name(key)
        owners = [name for name in sources if flag.startswith(f"{setting_name(name)}.")]
        if owners:
            owner = max(owners, key=len)
            own[owner][flag[len(owner) + 1 :]] = value
        elif flag in _IDLE_FLAGS or (flag == "network" and value in _DEEPEDIT_NETWORKS):
            logger.warning("--conf %s is accepted, but has no effect in this app.", key)
        elif "." in flag and not flag.startswith("network."):
            name = key.partition(".")[0]
            raise LowmemError(
                f"--conf {key}: {name!r} is not in --conf models. The nearest one is {nearest(name, sources)!r}."
            )
        elif flag not in _APP_FLAGS:
            shared[key] = value

    for_all = parse_layer(shared, "--conf", Path.cwd(), other_names=_APP_FLAGS + _IDLE_FLAGS)
    return {
        name: load_model(source, merge(for_all, parse_layer(own[name], f"--conf {name}", Path.cwd())), app_dir)
        for name, source in sources.items()
    }


def _sources(listed: str, app_dir: Path) -> dict[str, str]:
    """The name or file of each model, by its name."""
    sources: dict[str, str] = {}
    for item in filter(None, map(str.strip, listed.split(","))):
        for source in known_models(app_dir) if item == "all" else [item]:
            name = model_name(source)
            if sources.setdefault(name, source) != source:
                raise LowmemError(f"--conf models: {sources[name]} and {source} are both called {name!r}. Rename one.")
    if not sources:
        raise LowmemError(f"--conf models is empty. Choose from: {', '.join(known_models(app_dir))}.")
    return sources
