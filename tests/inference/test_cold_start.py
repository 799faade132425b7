"""The command runs an nnU-Net model without the imports that would take longer than torch's own."""

import subprocess
import sys

import pytest

from benchmarks.nnunet_results import write_results

_COMMAND = """
import sys
from lowmem.cli import main
assert main(sys.argv[1:]) == 0
print("Imported:", sorted({"monai", "torch._dynamo", "sympy", "skimage"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_an_nnunet_model_needs_neither_monai_nor_torchs_compiler(tmp_path, scan):
    folder, mask = write_results(tmp_path, mirror_axes=None), tmp_path / "mask.nii.gz"
    arguments = ["segment", scan, "--model", folder, "--output", mask, "--app", tmp_path]
    settings = ["--set", "device=cpu", "--set", f"cache_dir={tmp_path / 'cache'}"]
    command = [sys.executable, "-c", _COMMAND, *map(str, arguments), *settings]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "Imported: []" in done.stdout, done.stdout + done.stderr
    assert mask.is_file()
