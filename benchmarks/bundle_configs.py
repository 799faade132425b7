"""Write bundles that take the same steps as five of MONAI's model zoo, with any network and seeded weights."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.transforms import ResizeWithPadOrCrop

Config = dict[str, Any]


def step(target: str, keys: str = "image", **arguments: Any) -> Config:
    return {"_target_": target, "keys": keys, **arguments}


def resampled(pixdim: Any, **loading: Any) -> list[Config]:
    """Return the steps that load a scan, turn it to RAS and resample it."""
    return [
        step("LoadImaged", **loading),
        step("EnsureChannelFirstd"),
        step("Orientationd", axcodes="RAS"),
        step("Spacingd", pixdim=pixdim, mode="bilinear"),
    ]


def window(low: float, high: float) -> Config:
    return step("ScaleIntensityRanged", a_min=low, a_max=high, b_min=0, b_max=1, clip=True)


def invert(nearest: bool) -> Config:
    return step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=nearest)


SOFTMAX, ARGMAX = step("Activationsd", "pred", softmax=True), step("AsDiscreted", "pred", argmax=True)
SIGMOID, THRESHOLD = step("Activationsd", "pred", sigmoid=True), step("AsDiscreted", "pred", threshold=0.5)
PAINTING = "$lambda v: torch.where(v[[2]] > 0, 4, torch.where(v[[0]] > 0, 1, torch.where(v[[1]] > 0, 2, 0)))"


def config_of(network: Config, before: list[Config], after: list[Config], **inferer: Any) -> Config:
    """Return a config that segments the files in `scans`, and writes the masks to `output_dir`."""
    saving = step("SaveImaged", "pred", output_dir="@output_dir", output_postfix="", separate_folder=False)
    return {
        "bundle_root": ".",
        "output_dir": "$@bundle_root + '/eval'",
        "scans": [],
        "weights_name": "model.pt",
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "network_def": network,
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "dataset": {"_target_": "Dataset", "data": "$[{'image': s} for s in @scans]", "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": {"_target_": "SlidingWindowInferer", "sw_batch_size": 4, "overlap": 0.5} | inferer,
        "postprocessing": {"_target_": "Compose", "transforms": [*after, saving]},
        "loader": {
            "_target_": "CheckpointLoader",
            "load_path": "$@bundle_root + '/models/' + @weights_name",
            "load_dict": {"model": "@network"},
        },
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@dataloader",
            "network": "@network",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
            "val_handlers": ["@loader", {"_target_": "StatsHandler", "iteration_log": False}],
        },
        "initialize": ["$setattr(torch.backends.cudnn, 'benchmark', False)"],
        "run": ["$@evaluator.run()"],
    }


def spleen(network: Config, roi_size: Any) -> Config:
    """Its weights are loaded by a statement, and not by a handler."""
    before = [*resampled([1.5, 1.5, 2.0]), window(-57, 164), step("EnsureTyped")]
    config = config_of(network, before, [SOFTMAX, invert(nearest=False), ARGMAX], roi_size=roi_size)
    del config["evaluator"]["val_handlers"][0]
    return config | {"load_pretrain": True, "initialize": ["$@loader(@evaluator) if @load_pretrain else None"]}


def swin_unetr(network: Config, roi_size: Any) -> Config:
    before = [*resampled([1.5, 1.5, 2.0], reader="ITKReader"), window(-175, 250), step("EnsureTyped")]
    return config_of(network, before, [SOFTMAX, invert(nearest=False), ARGMAX], roi_size=roi_size)


def whole_body(network: Config, roi_size: Any) -> Config:
    """A switch chooses between two spacings, each with its own weights."""
    before = [
        *resampled("@pixdim"),
        step("NormalizeIntensityd", nonzero=True),
        step("ScaleIntensityd", minv=-1, maxv=1),
    ]
    inferer = {"overlap": "@displayable_configs#sw_overlap", "padding_mode": "replicate", "mode": "gaussian"}
    return config_of(network, before, [SOFTMAX, ARGMAX, invert(nearest=True)], roi_size=roi_size, **inferer) | {
        "displayable_configs": {"highres": True, "sw_overlap": 0.25},
        "pixdim": "$[1.5, 1.5, 1.5] if @displayable_configs#highres else [3.0, 3.0, 3.0]",
        "weights_name": "$'model.pt' if @displayable_configs#highres else 'model_lowres.pt'",
    }


def brats(network: Config, roi_size: Any) -> Config:
    """Each scan is a list of four files, which are neither turned nor resampled."""
    before = [step("LoadImaged"), step("NormalizeIntensityd", nonzero=True, channel_wise=True)]
    after = [SIGMOID, invert(nearest=False), THRESHOLD, step("Lambdad", "pred", func=PAINTING)]
    return config_of(network, before, after, roi_size=roi_size)


def prostate(network: Config, roi_size: Any) -> Config:
    """Its class numbers are interpolated linearly on their way back."""
    before = [*resampled([0.5] * 3), step("ScaleIntensityd", minv=0, maxv=1), step("NormalizeIntensityd")]
    largest = step("KeepLargestConnectedComponentd", "pred", applied_labels=[1, 2])
    return config_of(network, before, [ARGMAX, largest, invert(nearest=False)], roi_size=roi_size)


def seeded_network(spec: Config, seed: int = 0) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return ConfigParser({"network": spec}).get_parsed_content("network").eval()


@torch.no_grad()
def balance(network: torch.nn.Module, patch: torch.Tensor) -> None:
    """Centre each output on a (C, R, A, S) patch, so that a seeded network gives all of its labels."""
    logits = network(patch[None])[0].flatten(1)
    biases = [each for name, each in network.named_parameters() if name.endswith("bias") and len(each) == len(logits)]
    biases[-1].sub_(logits.mean(1))


def balanced_state(config: Config, scan: Path | list[Path]) -> dict[str, torch.Tensor]:
    """Return seeded weights that are balanced on the middle of `scan`."""
    network = seeded_network(config["network_def"])
    image = ConfigParser(copy.deepcopy(config)).get_parsed_content("preprocessing")({"image": scan})["image"]
    balance(network, ResizeWithPadOrCrop(config["inferer"]["roi_size"], mode="edge")(image).as_subclass(torch.Tensor))
    return network.state_dict()


def write_bundle(folder: Path, config: Config, state: dict[str, torch.Tensor], names: Sequence[str]) -> Path:
    """Write a bundle whose outputs have these `names`."""
    outputs = {"pred": {"channel_def": dict(enumerate(names))}}
    metadata = {"description": "A seeded network", "network_data_format": {"inputs": {}, "outputs": outputs}}
    for name in ("configs", "models"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "configs" / "inference.json").write_text(json.dumps(config))
    (folder / "configs" / "metadata.json").write_text(json.dumps(metadata))
    torch.save(state, folder / "models" / "model.pt")
    return folder
