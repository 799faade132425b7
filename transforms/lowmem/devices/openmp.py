"""Keep OpenMP's threads from spinning in a process that has imported torch before `lowmem` could ask for that."""

import math
import os
import sys
import threading
from functools import cache

import torch

_PARALLEL_VALUES = 2**16  # Torch gives a smaller operation to one thread.
_MOST_TEAMS = 3  # Where more would be needed, most CPUs are left to other programs.


@cache
def shorten_spinning() -> None:
    """Park teams of threads, since GNU OpenMP spins only briefly once it has more threads than there are CPUs.

    Otherwise each short operation waits for a time slice while another program, such as Slicer, uses a core.
    """
    helpers = torch.get_num_threads() - 1
    if sys.platform == "linux" and helpers and os.environ.get("OMP_WAIT_POLICY") == "PASSIVE":
        teams = math.ceil(len(os.sched_getaffinity(0)) / helpers) - 1
        for _ in range(teams if teams <= _MOST_TEAMS else 0):
            threading.Thread(target=_park_a_team, name="OpenMP", daemon=True).start()


def _park_a_team() -> None:
    torch.ones(_PARALLEL_VALUES, device="cpu")  # Each thread that starts a parallel operation gets a team of its own.
    threading.Event().wait()
