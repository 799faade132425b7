"""What the number of cached scans adds to a Train: `lowmem train` for one step, with one scan held out."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import label_of, make_studies
from lowmem.memory.peak import PeakMemory, TreeMemory
from lowmem.utils.units import GIB
from sample_data.phantom import write_phantom

_MODEL = "{labels: [liver, spleen], max_epochs: 1, steps_per_epoch: 1, max_minutes: 1, val_split: 0.001}"
_COMMAND = (sys.executable, "-c", "import sys, lowmem.cli; sys.exit(lowmem.cli.main())")


def train(studies: Path, folder: Path) -> tuple[float, float]:
    """Seconds and GiB. Without weights, so that Train also chooses the model."""
    with tempfile.TemporaryDirectory(dir=folder) as app:
        options = ["--model", str(folder / "organs.yaml"), "--app", app, "--set", f"cache_dir={folder / 'cache'}"]
        start = time.monotonic()
        with subprocess.Popen(
            [*_COMMAND, "train", studies, *options], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            with PeakMemory(TreeMemory(process.pid)) as memory:
                printed = process.communicate()[0]
            if process.returncode:
                raise RuntimeError(f"Train has failed:\n{printed[-3000:]}")
        return time.monotonic() - start, memory.peak_bytes / GIB


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("--scans", type=int, nargs="+", default=[10, 1000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-") as name:
        folder, scan = Path(name), Path(name) / "phantom.nii.gz"
        write_phantom(scan, label_of(scan), seed=0, shape=(32, 32, 32), organs=2)
        (folder / "organs.yaml").write_text(_MODEL)
        for count in args.scans:
            studies = make_studies(folder / f"{count}-scans", scan, count, labelled=True)
            train(studies, folder)  # fills the cache
            seconds, gib = np.median([train(studies, folder) for _ in range(3)], axis=0)
            print(f"{count} cached scans: {seconds:.1f} s, {gib:.2f} GiB in all (the median of 3)", flush=True)


if __name__ == "__main__":
    main()
