"""Run TotalSegmentator's own code, or ours, on the weights in a folder that takes the place of its home.

Each of nnU-Net's worker processes imports this module again. Its heavy imports are local, to spare them that cost.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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


def run_theirs(home: Path, scan: Path, mask: Path, **arguments: Any) -> None:
    """Write one mask with all structures. Weights that `home` lacks are an error, and are never downloaded."""
    from totalsegmentator import python_api

    with at_home(home), patch.object(python_api, "download_pretrained_weights"):
        python_api.totalsegmentator(scan, mask, ml=True, device="cpu", quiet=True, **arguments)


def without_workers(threads: int | None = None) -> AbstractContextManager[Any]:
    """Have nnU-Net do all in one process, since each of its workers takes seconds to start."""
    import torch

    def predict(predictor: Any, scans: str, masks: str, **_: Any) -> None:
        torch.set_num_threads(threads or torch.get_num_threads())
        predictor.predict_from_files_sequential(scans, masks)

    return patch.object(import_theirs(), "predict_from_files", predict)


def totalsegmentator_mask(home: Path, scan: Path, **arguments: Any) -> Any:
    """Return the (I, J, K) mask that it makes in this process."""
    import torch

    from benchmarks.common import read_voxels

    with without_workers(torch.get_num_threads()):
        run_theirs(home, scan, mask := home / "theirs.nii.gz", **arguments)
    return read_voxels(mask)


def main() -> None:
    """Make one Run for `launch.measure_program`. All imports come before its clock starts."""
    from benchmarks.peers.job import timed

    program, (home, scan, mask), options = sys.argv[1], map(Path, sys.argv[2:5]), json.loads(sys.argv[5])
    with at_home(home), ExitStack() as stack:
        if program == "theirs":
            import_theirs()
            if not options.pop("workers"):
                stack.enter_context(without_workers())
            timed(lambda: run_theirs(home, scan, mask, **options))
            return
        from lowmem import load_model, segment

        if options.pop("blends_logits", False):
            stack.enter_context(patch("lowmem.inference.planning.blended_head", lambda _: None))
        timed(lambda: segment(scan, load_model(program, options), mask).memory)


if __name__ == "__main__":
    main()
