"""The ranks of tests/training/test_ranks.py run these functions. Spawned processes can import this module."""

import itertools
import os
from contextlib import closing

import psutil
import torch

from lowmem.cache.store import Cache
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_cases
from lowmem.devices import process_group
from lowmem.devices.placement import CPU, Placement
from lowmem.evaluation import validation
from lowmem.memory.fallback import OomFallback
from lowmem.memory.plan import Plan
from lowmem.networks.build import build_network
from lowmem.optimization import gradients
from lowmem.optimization.learner import Learner
from lowmem.optimization.optimizer import Optimizer
from lowmem.training import trainer
from tests.support.gpus import spy


class Patch:
    """This replaces `monkeypatch` for `spy`, in a process that ends with the test."""

    setattr = staticmethod(setattr)


def steps(settings, cases, group, patch=Patch):
    """Return each rank's patches and gradients in two steps. The second rank runs out of memory halfway once."""
    learner = Learner(build_network(settings, group.rank), settings, group)
    learner.join_group()
    fallback = OomFallback(Plan(Placement(CPU, CPU, 2)), lambda _: Plan(Placement(CPU, CPU, 1, checkpointing=True)))
    images, found, calls = [], [], []

    def run_out_once(*_):
        calls.append(None)
        if group.rank == 1 and len(calls) == 1:
            raise torch.OutOfMemoryError

    spy(patch, gradients, "loss_of", run_out_once)  # which is after the ranks have exchanged their sums
    parameters = list(learner.network.parameters())
    spy(patch, torch.nn.utils, "clip_grad_norm_", lambda *_: found.append([each.grad.clone() for each in parameters]))
    patch.setattr(Optimizer, "step", lambda *_: None)
    with closing(batches(cache_cases(cases, settings, group=group)[0], settings, group=group)) as stream:
        for _ in range(2):
            images.append((batch := next(stream)).images)
            fallback.attempt("", lambda plan, batch=batch: learner.step(batch, 0, plan.placement))
    return group.gather((torch.stack(images), found, len(fallback.notes)))


def train_and_report(model, cases, group):
    """Return each rank's result, what it cached and validated, and its weights at the end."""
    cached, validated, learners = [], [], []
    spy(Patch, Cache, "_build", lambda _, recipe: cached.append(recipe.source))
    spy(Patch, validation, "dice_of", lambda case, *_: validated.append(case.name))
    spy(Patch, Learner, "join_group", learners.append)
    result = trainer._train_in_group(model, cases, group)
    return group.gather((result, cached, validated, learners[0].network.state_dict()))


def train_until(fate, model, cases, variables):
    """Train under `torchrun`'s variables. The second rank dies, freezes or fails at its fifth step."""
    os.environ.update(variables)
    process_group.SILENCE_SECONDS = 6 if fate == "freezes" else 120

    calls = itertools.count()

    def meet_fate(*_):
        if next(calls) == 4 and os.environ["RANK"] == "1":
            if fate == "fails":
                raise OSError("its disk is gone")
            psutil.Process().kill() if fate == "dies" else psutil.Process().suspend()

    spy(Patch, Learner, "step", meet_fate)
    trainer.train(model, cases)


def die_as_second(group):
    if group.rank == 1:
        psutil.Process().kill()
    group.gather(None)
