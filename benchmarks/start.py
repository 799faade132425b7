"""Measure what the number of cached scans adds to a `lowmem train` of one step, with one scan held out."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import label_path, make_studies, scratch_folder
from benchmarks.measurement import measure_python
from sample_data.phantom import write_phantom

_MODEL = "{labels: [liver, spleen], max_epochs: 1, steps_per_epoch: 1, max_minutes: 1, val_split: 0.001}"


def train(studies: Path, folder: Path) -> tuple[float, float]:
    """Return the GiB and seconds of a Train. It starts without weights, so it also chooses the network."""
    with scratch_folder(folder) as app:
        options = ["--model", folder / "organs.yaml", "--app", app, "--set", f"cache_dir={folder / 'cache'}"]
        return measure_python("-m", "lowmem", "train", studies, *options)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("--scans", type=int, nargs="+", default=[10, 1000])
    args = parser.parse_args()
    with scratch_folder() as folder:
        scan = folder / "phantom.nii.gz"
        write_phantom(scan, label_path(scan), seed=0, shape=(32, 32, 32), organs=2)
        (folder / "organs.yaml").write_text(_MODEL)
        for count in args.scans:
            studies = make_studies(folder / f"{count}-scans", scan, count, labelled=True)
            train(studies, folder)  # fills the cache
            gib, seconds = np.median([train(studies, folder) for _ in range(3)], axis=0)
            print(f"{count} cached scans: {seconds:.1f} s, {gib:.2f} GiB in all (the median of 3)", flush=True)


if __name__ == "__main__":
    main()
