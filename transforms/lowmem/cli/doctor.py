"""`lowmem doctor`."""

import argparse

from lowmem.cli.options import add_model_options, make_command, settings_from
from lowmem.doctor import examine
from lowmem.errors import LowmemError


def configure(parser: argparse.ArgumentParser) -> None:
    make_command(parser, run)
    add_model_options(parser, required=False)


def run(args: argparse.Namespace) -> int:
    faults = 0
    for finding in examine([settings_from(args).cache_dir], try_gpus=True):
        print(finding, flush=True)
        faults += finding.is_fault
    if faults:
        raise LowmemError(f"{faults} fault(s) found.")
    return 0
