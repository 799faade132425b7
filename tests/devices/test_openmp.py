"""Enough teams are parked for OpenMP to have more threads than there are CPUs, and only where that helps."""

import sys
from unittest.mock import Mock

import pytest

from lowmem.devices import openmp


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has GNU OpenMP")
@pytest.mark.parametrize(
    ("threads", "cpus", "policy", "teams"),
    [(2, 2, "PASSIVE", 1), (4, 8, "PASSIVE", 2), (1, 2, "PASSIVE", 0), (2, 64, "PASSIVE", 0), (2, 2, "ACTIVE", 0)],
)
def test_the_number_of_parked_teams(monkeypatch, threads, cpus, policy, teams):
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    monkeypatch.setattr(openmp.torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(openmp.os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(openmp, "threading", threading := Mock())
    openmp.shorten_spinning.__wrapped__()
    assert threading.Thread.return_value.start.call_count == teams
