"""Run TotalSegmentator's own code on the weights in a folder that takes the place of its home.

Each of nnU-Net's worker processes imports this module again. Its heavy imports are local, to spare them that cost.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch


def results_in(home: Path) -> Path:
    return home / "nnunet" / "results"


@contextmanager
def at_home(home: Path) -> Iterator[None]:
    """Have both programs look for weights in `home`, and have TotalSegmentator send no usage statistics."""
    config = {"send_usage_stats": False, "prediction_counter": 0, "statistics_disclaimer_shown": True}
    (home / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with patch.dict(os.environ, TOTALSEG_HOME_DIR=str(home), TOTALSEG_WEIGHTS_PATH=str(results_in(home))):
        yield


def import_theirs() -> Any:
    """Import its predictor without its reader of DICOM, which needs the pydicom 3 that MONAI Label rules out."""
    sys.modules.setdefault("dicom2nifti", ModuleType("dicom2nifti"))
    import_module("totalsegmentator.python_api")
    return import_module("totalsegmentator.nnunet").nnUNetPredictor


def without_downloads() -> AbstractContextManager[Any]:
    """Make it an error if weights are missing."""
    import_theirs()
    return patch("totalsegmentator.python_api.download_pretrained_weights")


def totalsegmentator_mask(home: Path, scan: Path, **arguments: Any) -> Any:
    """Return its (I, J, K) mask. It is made in this process, since each of nnU-Net's workers takes seconds to start."""
    import torch
    from totalsegmentator.python_api import totalsegmentator

    from benchmarks.common import read_voxels

    threads, mask = torch.get_num_threads(), home / "theirs.nii.gz"

    def predict(predictor: Any, scans: str, masks: str, **_: Any) -> None:
        torch.set_num_threads(threads)
        predictor.predict_from_files_sequential(scans, masks)

    with at_home(home), without_downloads(), patch.object(import_theirs(), "predict_from_files", predict):
        totalsegmentator(scan, mask, ml=True, device="cpu", quiet=True, **arguments)
    return read_voxels(mask)


def main() -> None:
    """Run the command `TotalSegmentator`. The first argument is its home, and the others are its own."""
    with at_home(Path(sys.argv.pop(1))), without_downloads():
        import_module("totalsegmentator.bin.TotalSegmentator").main()


if __name__ == "__main__":
    main()
