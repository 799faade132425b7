"""From `--conf` flags to models."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from lowmem import LowmemError, load_model
from lowmem.inference.uncertainty import MOST_SAMPLES
from lowmem.models.loading import known_models, model_name
from lowmem.models.model import Model
from lowmem.models.settings import merge, nearest, parse_layer, setting_name

logger = logging.getLogger(__name__)

# Flags of the stock app for things that this one does not have.
_IDLE_FLAGS = ("auth_token", "heuristic_planner", "preload", "spatial_size", "target_spacing", "zoo_repo", "zoo_source")
_DEEPEDIT_NETWORKS = ("dynunet", "unetr")  # what the stock flag `network` takes


class Flags(BaseModel):
    """Those that concern the app, and no single model."""

    skip_trainers: bool = False
    scribbles: bool = True
    epistemic_enabled: bool = False
    epistemic_samples: Annotated[int, Field(ge=2, le=MOST_SAMPLES)] = 5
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
