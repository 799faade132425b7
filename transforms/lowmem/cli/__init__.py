"""The `lowmem` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lowmem.errors import LowmemError

# Each is a module here. Only the chosen one is imported, so `doctor` runs where the others cannot.
_COMMANDS = {
    "segment": "Write a mask for each scan.",
    "train": "Train a model on labelled scans and publish its weights.",
    "evaluate": "Run a model on labelled scans and print Dice and surface Dice per label.",
    "restore": "Serve the weights that were served before.",
    "plan": "Show the memory that Run and Train would take, and where they would compute.",
    "doctor": "Check the GPU, the packages, the RAM and the cache's disk.",
    "cache": "List, fill or empty the disk cache.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("lowmem", description="Train and run segmentation models in little memory.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    arguments = sys.argv[1:] if arguments is None else arguments
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:
            import_module(f"lowmem.cli.{name}").configure(command)
    args = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name with accents must not end a batch whose output is redirected
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lowmem").setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    try:
        return args.run(args)
    except (LowmemError, OSError) as error:
        print(f"lowmem: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
