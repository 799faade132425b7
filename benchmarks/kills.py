"""Kill the trainer at random moments, as Stop does, and check after each that nothing is lost or left behind.

A quarter of the kills come at a random time. The others come at a random step of the trainer's work on files, which is
where a kill could do harm, and which a random time would seldom hit.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import lowmem
from lowmem.cache.store import Cache
from lowmem.inference.predict import load_network
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.model import Model
from lowmem.reporting.stats import read_stats
from sample_data.phantom import write_studies

_PATIENCE_SECONDS = 300
# Steps of the work on files, and about how many of them a Train has.
_AIMS = {
    "cache": (r"lowmem-v\d", 200),
    "model folder": (r"[/\\]model[/\\]", 150),
    "weights": (r"^os.rename .*\.pt'", 8),
}


def _model(folder: Path, seed: int = 0) -> Model:
    network = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]}
    settings = {"labels": "liver,spleen", "roi_size": 16, "spacing": 3, "network": network, "device": "cpu"}
    schedule = {"max_epochs": 4, "steps_per_epoch": 2, "val_interval": 1, "seed": seed}
    return lowmem.load_model("m", settings | schedule | {"cache_dir": folder / "cache"}, folder)


def _train(folder: Path, seed: int, cases: int, fatal: tuple[str, int] | None, started: Any) -> None:
    """`fatal` is one of `_AIMS`, and how many of its steps the process survives."""
    steps = itertools.count()

    def watch(event: str, arguments: tuple) -> None:
        is_on_files = event in ("open", "os.rename", "os.remove", "os.mkdir")
        if fatal and is_on_files and re.search(_AIMS[fatal[0]][0], f"{event} {arguments}") and next(steps) == fatal[1]:
            psutil.Process().kill()

    logging.disable(logging.WARNING)
    train, model, found = lowmem.train, _model(folder, seed), lowmem.find_cases(folder / "studies")[:cases]
    sys.addaudithook(watch)
    started.set()
    train(model, found)


def _leftovers(folder: Path) -> list[Path]:
    return [*folder.rglob("*.partial"), *folder.glob("cache/*/leases/*")]


def trainer_context() -> Any:
    """Its processes are spared the import of MONAI, where the system allows."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    if os.name != "nt":
        context.set_forkserver_preload(["lowmem.training.trainer", "torch._dynamo", "torch.utils.tensorboard"])
    return context


def kill_trainers(folder: Path, kills: int, seed: int = 0) -> Counter[str]:
    """Return how many kills came in each stage. Raises AssertionError at the first harm."""
    context = trainer_context()
    write_studies(folder / "studies", 4, 0, (64, 64, 48), (1.5, 1.5, 2.0), organs=2)
    model, random = _model(folder), np.random.default_rng(seed)
    stages: Counter[str] = Counter()

    def run(cases: int, fatal: tuple[str, int] | None = None, seconds: float = _PATIENCE_SECONDS) -> tuple[int, float]:
        started = context.Event()
        # Half of the Trains have the seed of the one before, and so resume it.
        process = context.Process(target=_train, args=(folder, int(random.integers(2)), cases, fatal, started))
        process.start()
        assert started.wait(_PATIENCE_SECONDS), "the trainer did not start"
        start = time.monotonic()
        process.join(seconds)
        children = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
        process.kill()
        process.join()
        assert not psutil.wait_procs(children, timeout=5)[1], "a process has outlived the trainer"
        return process.exitcode, time.monotonic() - start

    status, whole_seconds = run(cases=4)
    assert status == 0, "the first Train failed"
    while stages.total() < kills:
        aim = ("time", *_AIMS)[stages.total() % 4]
        if aim == "cache" or random.random() < 0.5:
            Cache(folder / "cache").clear()
        served = model.published_path.read_bytes()
        # With two cases there is no score, so every epoch is published.
        cases = 2 if aim == "weights" else int(random.choice([2, 4]))
        if aim == "time":
            status, _ = run(cases, seconds=random.uniform(0, whole_seconds))
        else:
            status, _ = run(cases, (aim, int(random.integers(_AIMS[aim][1]))))
        if status == 0:
            assert not _leftovers(folder), f"a whole Train has left {_leftovers(folder)}"
            continue
        assert status != 1, f"the Train after a kill failed: {read_stats(model).get('error')}"
        stages[_stage(model, folder)] += 1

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


def _stage(model: Model, folder: Path) -> str:
    """By what the kill has left."""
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
    with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-") as folder:
        stages = kill_trainers(Path(folder).resolve(), args.kills, args.seed)
    print(f"{args.kills} kills did no harm: {', '.join(f'{count} {stage}' for stage, count in stages.most_common())}.")


if __name__ == "__main__":
    main()
