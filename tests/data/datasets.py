"""Write small nnU-Net data sets, and cache the cases of a folder."""

import json
from pathlib import Path

import numpy as np

import lowmem
from lowmem.data.cached_cases import cache_cases
from tests.support import balls
from tests.support.helpers import make_model, save_nifti

GRID = balls.centred("RAS", (2, 2, 2), (24, 20, 18))

TRUTH = balls.truth(*GRID)

NAMES = {"background": 0, "liver": 1, "spleen": 2, "lesion": 3}


def save(path, voxels):
    return save_nifti(path, voxels, GRID[1])


def nnunet(folder="raw", names="abc", channels=("CT",), labels=NAMES, truth=TRUTH, first_seed=0):
    for seed, name in enumerate(names, start=first_seed):
        for number in range(len(channels)):
            save(f"{folder}/imagesTr/{name}_{number:04d}.nii.gz", balls.scanned(*GRID, seed) + np.int16(1000 * number))
        save(f"{folder}/labelsTr/{name}.nii.gz", truth)
    content = {"channel_names": dict(enumerate(channels)), "labels": labels, "file_ending": ".nii.gz"}
    Path(folder, "dataset.json").write_text(json.dumps(content))
    return Path(folder)


def cached(folder, labels="liver,spleen,lesion", **settings):
    return cache_cases(lowmem.find_cases(folder), make_model(Path.cwd(), labels=labels, **settings).configured)
