"""The `lowmem` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from lowmem.cli import cache, evaluate, segment, train
from lowmem.errors import LowmemError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("lowmem", description="Train and run segmentation models in little memory.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (segment, train, evaluate, cache):
        command.add_to(commands)
    args = parser.parse_args(arguments)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lowmem").setLevel(logging.INFO)
    try:
        return args.run(args)
    except (LowmemError, OSError) as error:
        print(f"lowmem: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
