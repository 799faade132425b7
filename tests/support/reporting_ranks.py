"""The ranks of tests/training/test_progress.py run this. Spawned processes can import this module."""

import logging

import psutil

from lowmem.utils.progress import counting


def report_and_die(group):
    with counting(f"Epochs of rank {group.rank}", 2), counting("Steps", 3) as advance:
        advance(1)
        logging.getLogger("lowmem").warning("Look out.")
        group.gather(None)
        psutil.Process().kill()
