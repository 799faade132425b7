"""Check the installation: `lowmem doctor`."""

import argparse

from lowmem.cli.options import settings_from
from lowmem.doctor import examine
from lowmem.errors import LowmemError


def run(args: argparse.Namespace) -> int:
    faults = 0
    for finding in examine([settings_from(args).cache_dir], try_gpus=True):
        print(finding, flush=True)
        faults += finding.is_fault
    if faults:
        raise LowmemError(f"{faults} fault(s) found.")
    return 0
