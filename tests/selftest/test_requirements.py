"""`selftest-requirements.txt` is enough, on a machine that has only torch."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
from lowmem.cli import main
from lowmem.selftest import checks
tiny = {"network": {"_target_": "SegResNet", "blocks_down": [1], "blocks_up": []}, "roi_size": 16}
checks.MASK_MODEL |= tiny
checks.LEARNING_MODEL |= tiny | {"steps_per_epoch": 12, "learning_rate": 0.05}
checks.MASK_SCAN = (20, 16, 12), (1.4, 1.7, 2.5)
main(["selftest", "--device", "cpu"])
"""


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needed = map(Requirement, metadata.requires(name) or [])
            waiting += [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_the_selftest_passes_with_all_other_packages_hidden_and_leaves_no_file(pytestconfig, tmp_path):
    lines = (pytestconfig.rootpath / "selftest-requirements.txt").read_text(encoding="utf-8").splitlines()
    listed = [Requirement(line).name for line in lines if not line.startswith("#")]
    brought = with_dependencies(["torch", "monai", *listed]) | {"radiology-lowmem"}
    hidden = {
        module
        for module, owners in metadata.packages_distributions().items()
        if brought.isdisjoint(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    }
    assert {"monailabel", "mlflow", "skimage"} <= hidden
    inherited = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    folders = dict.fromkeys(["HOME", "USERPROFILE", "TMPDIR"], str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *hidden], env=inherited | folders, capture_output=True, text=True, timeout=300
    )
    assert "6 passed, 0 failed" in done.stdout, done.stdout + done.stderr
    assert "skip  Run on the CPU with its fast back end: The package llvmlite is not installed" in done.stdout
    assert list(tmp_path.iterdir()) == []
