"""Run the `lowmem` command."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from lowmem.cli.bars import progress_bars
from lowmem.cli.parser import make_parser
from lowmem.errors import LowmemError

# A server's terminal is its log, and its progress is on the status page. The other two must run without tqdm.
_WITHOUT_BARS = ("serve", "doctor", "selftest")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    args = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name with accents must not end a batch whose output is redirected.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    is_leader = os.environ.get("RANK", "0") == "0"
    logging.getLogger("lowmem").setLevel(logging.INFO if is_leader else logging.WARNING)
    try:
        # Torch takes seconds to import, and `doctor` must run where it is broken. So a mistyped setting is refused
        # first, and then only the chosen command is imported.
        import_module("lowmem.cli.options").parse_set_options(args)
        with nullcontext() if args.command in _WITHOUT_BARS else progress_bars(is_leader):
            return import_module(f"lowmem.cli.{args.command}").run(args)
    except (LowmemError, OSError) as error:
        print(f"lowmem: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
