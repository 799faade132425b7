"""Kill the trainer at random moments, as Stop does, and check after each that nothing is lost or left behind.

A quarter of the kills come at a random time. The others come at a random file operation, since that is where a kill
could do harm, and a random time would seldom hit one.
"""

import argparse
import itertools
import logging
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import lowmem
from benchmarks.common import scratch_folder
from benchmarks.forking import warm_context
from lowmem.cache.store import Cache
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.model import Model
from lowmem.models.networks import load_network
from lowmem.reporting.stats import read_stats
from sample_data.phantom import write_studies

_TIMEOUT_SECONDS = 300
# Each target has a pattern that matches some file operations, and about the number of them in one Train.
_TARGETS = {
    "cache": (r"lowmem-v\d", 200),
    "model folder": (r"[/\\]model[/\\]", 150),
    "weights": (r"^os.rename .*\.pt'", 8),
}


def _model(folder: Path, seed: int = 0) -> Model:
    network = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]}
    settings = {"labels": "liver,spleen", "roi_size": 16, "spacing": 3, "network": network, "device": "cpu"}
    schedule = {"max_epochs": 4, "steps_per_epoch": 2, "val_interval": 1, "seed": seed}
    return lowmem.load_model("m", settings | schedule | {"cache_dir": folder / "cache"}, folder)


def _train(folder: Path, seed: int, cases: int, kill_at: tuple[str, int] | None, started: Any) -> None:
    """Train in this process. `kill_at` names one of `_TARGETS` and how many of its file operations to survive."""
    matches = itertools.count()

    def watch(event: str, arguments: tuple) -> None:
        if kill_at and event in ("open", "os.rename", "os.remove", "os.mkdir"):
            target, survived = kill_at
            if re.search(_TARGETS[target][0], f"{event} {arguments}") and next(matches) == survived:
                psutil.Process().kill()

    logging.disable(logging.WARNING)
    train, model, found = lowmem.train, _model(folder, seed), lowmem.find_cases(folder / "studies")[:cases]
    sys.addaudithook(watch)
    started.set()
    train(model, found)


def _leftovers(folder: Path) -> list[Path]:
    return [*folder.rglob("*.partial"), *folder.glob("cache/*/leases/*")]


def kill_trainers(folder: Path, kills: int, seed: int = 0) -> Counter[str]:
    """Return how many kills came in each stage of Train. Raise AssertionError at the first sign of harm."""
    context = warm_context()
    write_studies(folder / "studies", 4, 0, (64, 64, 48), (1.5, 1.5, 2.0), organs=2)
    model, random = _model(folder), np.random.default_rng(seed)
    stages: Counter[str] = Counter()

    def run(cases: int, kill_at: tuple[str, int] | None = None, seconds: float = _TIMEOUT_SECONDS) -> tuple[int, float]:
        started = context.Event()
        # Half of the Trains have the seed of the one before, and so resume it.
        process = context.Process(target=_train, args=(folder, int(random.integers(2)), cases, kill_at, started))
        process.start()
        assert started.wait(_TIMEOUT_SECONDS), "the trainer did not start"
        start = time.monotonic()
        process.join(seconds)
        children = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
        process.kill()
        process.join(_TIMEOUT_SECONDS)
        assert not psutil.wait_procs(children, timeout=5)[1], "a process has outlived the trainer"
        return process.exitcode, time.monotonic() - start

    status, whole_seconds = run(cases=4)
    assert status == 0, "the first Train failed"
    while stages.total() < kills:
        target = ("time", *_TARGETS)[stages.total() % 4]
        if target == "cache" or random.random() < 0.5:
            Cache(folder / "cache").clear()
        served = model.published_path.read_bytes()
        # With two cases there is no score, so every epoch is published.
        cases = 2 if target == "weights" else int(random.choice([2, 4]))
        if target == "time":
            status, _ = run(cases, seconds=random.uniform(0, whole_seconds))
        else:
            status, _ = run(cases, (target, int(random.integers(_TARGETS[target][1]))))
        if status == 0:
            assert not _leftovers(folder), f"a whole Train has left {_leftovers(folder)}"
            continue
        assert status != 1, f"the Train after a kill failed: {read_stats(model).get('error')}"
        stages[_stage_at_kill(model, folder)] += 1

        load_network(model.served())
        kept = [model.published_path, *model.earlier_dir.glob("[!.]*.pt"), *model.run_dir.glob("unpublished.pt")]
        assert all(read_checkpoint(path).state for path in kept)
        assert not list(model.run_dir.glob("*.resume")), "a kill has left a state that cannot be resumed"
        assert any(path.read_bytes() == served for path in kept), "the weights that were served are lost"
        assert read_stats(model)["stage"] in ("interrupted", "done"), "a killed run looks as if it were going on"
        assert len(_leftovers(folder)) <= 3, f"files pile up: {_leftovers(folder)}"
    assert run(cases=4)[0] == 0, "the last Train failed"
    assert not _leftovers(folder), f"a whole Train has left {_leftovers(folder)}"
    return stages


def _stage_at_kill(model: Model, folder: Path) -> str:
    """Tell from the files that are left what the trainer was doing when it was killed."""
    if any(path.stat().st_size > 10_000 for path in model.weights_dir.rglob("*.partial")):
        return "writing weights"
    if any((folder / "cache").rglob("*.partial")):
        return "writing to the cache"
    return "writing stats" if any(model.weights_dir.rglob("*.partial")) else "between writes"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with scratch_folder() as folder:
        stages = kill_trainers(folder, args.kills, args.seed)
    print(f"{args.kills} kills did no harm: {', '.join(f'{count} {stage}' for stage, count in stages.most_common())}.")


if __name__ == "__main__":
    main()
