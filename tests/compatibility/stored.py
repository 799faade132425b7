"""Read the files in a release's `stored.zip`. The release and today's code both do it in this way."""

import json
import shutil

import torch

import lowmem
from tests.compatibility import examples

LABELLED = ["case0", "case1", "case2", "case3"]
# These are stored in formats 1, 2 and 3, by each release that has the format. Train was stopped in the third epoch.
TRAINED = {
    "organs": examples.PLAIN | {"labels": {"liver": 5, "spleen": 2}},
    "clicked": examples.WITH_CLICKS | {"click_sigma": 1.5, "click_shape": "ball", "axes": "file"},
    "painted": examples.PLAIN | {"activation": "sigmoid", "painted": True},
}
SCHEDULE = {"max_epochs": 4, "steps_per_epoch": 25, "val_interval": 1, "learning_rate": 0.1, "augment": False}
BY_HAND = """\
# This file is in UTF-16 and is indented with tabs, as Notepad may leave it.
extends: segmentation_spleen
labels:
\tLeber: 6
\tMilz (größer): 1
roi-size: 64x64x32
spacing: 2
intensity: -57,164,smooth
network:
\tdropout: 0.1
gpu_budget: 6GiB
mirror: A,S
"""


def unpack(release, folder):
    shutil.unpack_archive(release / "stored.zip", folder)
    return folder


def trained_in(folder):
    return [name for name in TRAINED if (folder / "app" / "models" / f"{name}.yaml").is_file()]


def conf(folder):
    return {"models": ",".join(trained_in(folder))} | examples.on_the_cpu(folder)


def model_in(name, folder):
    return lowmem.load_model(name, examples.on_the_cpu(folder), folder / "app")


def mask_of(name, folder):
    clicks = examples.CLICKS if "clicks" in TRAINED[name] else None
    scan, model = folder / "studies" / "unlabelled.nii.gz", model_in(name, folder)
    return examples.voxels_of(lowmem.segment(scan, model, folder / "mask.nrrd", clicks=clicks).path)


def described(name, folder):
    """Say what published weights tell of themselves, without their model file or the record of their split."""
    shared = shutil.copy(folder / "app" / "model" / f"{name}.pt", folder / "shared.pt")
    model = lowmem.load_model("shared", examples.on_the_cpu(folder) | {"weights": shared}, folder)
    scan, _, affine = examples.phantom()
    unlike = examples.save(folder / "unlike.nii", scan * 30, affine)
    settings = model.run_settings().model_dump(mode="json", exclude={"cache_dir", "weights"})
    scores = lowmem.evaluate(model, lowmem.find_cases(folder / "studies"))
    return {
        "settings": settings,
        "dice": scores.by_label,
        "trained_on": sorted(seen.by_case) if (seen := getattr(scores, "trained_on", None)) else None,
        "warnings": len(lowmem.segment(unlike, model, folder / "mask.seg.nrrd", declared_values=True).notes),
    }


def resumed(name, folder):
    """Go on with the Train that was stopped, and say where it began and what it ended with."""
    model = model_in(name, folder)
    result = lowmem.train(model, lowmem.find_cases(folder / "studies"))
    weights = torch.load(result.weights, weights_only=True)["model"]
    return {
        "resumed_at": json.loads((model.run_dir / "train_stats.json").read_bytes()).get("resumed_at"),
        "steps": result.steps,
        "run": result.report.parent.name,
        "weights": [round(value, 5) for tensor in weights.values() for value in tensor.flatten().tolist()],
    }
