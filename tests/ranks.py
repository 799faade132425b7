"""What the ranks of tests/test_ranks.py do. It is a module of its own so that spawned processes can import it."""

import itertools
import os
import socket
import sys
from contextlib import closing

import psutil
import torch
from torch.distributed import TCPStore, run

from lowmem import team as team_module
from lowmem.cache.store import Cache
from lowmem.memory.ladder import Ladder
from lowmem.memory.placement import CPU, Placement
from lowmem.memory.plan import Plan
from lowmem.models.network import build_network
from lowmem.training import gradients, trainer, validation
from lowmem.training.batches import batches
from lowmem.training.dataset import cache_cases
from lowmem.training.learner import Learner
from lowmem.training.optimizer import Optimizer
from tests.cards import spy


class Patch:
    """For `spy`, in a process that ends with the test."""

    setattr = staticmethod(setattr)


def store_on_loopback():
    """By itself, torch would listen on every interface."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        return TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def steps(settings, cases, team, patch=Patch):
    """For each rank, the patches and the gradients of two steps. The second rank runs out of memory halfway once."""
    learner = Learner(build_network(settings.model_copy(update={"seed": team.rank})), settings, team)
    learner.join_team()
    ladder = Ladder(Plan(Placement(CPU, CPU, 2)), lambda _: Plan(Placement(CPU, CPU, 1, checkpointing=True)))
    images, found, calls = [], [], []

    def run_out_once(*_):
        calls.append(None)
        if team.rank == 1 and len(calls) == 1:
            raise torch.OutOfMemoryError

    spy(patch, gradients, "loss_of", run_out_once)  # which is after the ranks have exchanged their sums
    parameters = list(learner.network.parameters())
    spy(patch, torch.nn.utils, "clip_grad_norm_", lambda *_: found.append([each.grad.clone() for each in parameters]))
    patch.setattr(Optimizer, "step", lambda *_: None)
    with closing(batches(cache_cases(cases, settings, team=team)[0], settings, team=team)) as stream:
        for _ in range(2):
            images.append((batch := next(stream)).images)
            ladder.attempt("", lambda plan, batch=batch: learner.step(batch, 0, plan.placement))
    return team.gather((torch.stack(images), found, len(ladder.notes)))


def train_and_tell(model, cases, team):
    """For each rank: its result, what it cached and validated, and its weights at the end."""
    cached, validated, learners = [], [], []
    spy(Patch, Cache, "_build", lambda _, recipe: cached.append(recipe.source))
    spy(Patch, validation, "dice_of", lambda case, *_: validated.append(case.name))
    spy(Patch, Learner, "join_team", learners.append)
    result = trainer._train_in_team(model, cases, team)
    return team.gather((result, cached, validated, learners[0].network.state_dict()))


def train_until(fate, model, cases, variables):
    """Under `torchrun`'s variables. The second rank dies, freezes or fails at its fifth step."""
    os.environ.update(variables)
    team_module.SILENCE_SECONDS = 6 if fate == "freezes" else 120

    calls = itertools.count()

    def meet_fate(*_):
        if next(calls) == 4 and os.environ["RANK"] == "1":
            if fate == "fails":
                raise OSError("its disk is gone")
            psutil.Process().kill() if fate == "dies" else psutil.Process().suspend()

    spy(Patch, Learner, "step", meet_fate)
    trainer.train(model, cases)


def die_as_second(team):
    if team.rank == 1:
        psutil.Process().kill()
    team.gather(None)


if __name__ == "__main__":  # torchrun, which shares a store of its own process
    store = store_on_loopback()
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
