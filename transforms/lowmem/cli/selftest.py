"""Try Run and Train on this machine: `lowmem selftest`."""

import argparse
from pathlib import Path

from lowmem.selftest.runner import run_selftest
from lowmem.settings.layers import parse_layer


def run(args: argparse.Namespace) -> int:
    device = parse_layer({"device": args.device}, "--device", Path.cwd())["device"]
    return 0 if run_selftest(device) else 1
