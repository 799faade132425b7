"""Start a process for each GPU of this machine, as `torchrun` would. This implements the setting `multi_gpu`."""

import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.multiprocessing.spawn import ProcessException, start_processes

from lowmem.devices.gpu import gpu_names
from lowmem.devices.process_group import LostRankError, ProcessGroup, joined_group
from lowmem.errors import LowmemError
from lowmem.settings.schema import TrainSettings
from lowmem.training.relay import receiving, sending

T = TypeVar("T")
_POLL_SECONDS = 0.05


def gpus_to_use(settings: TrainSettings) -> int:
    wanted = settings.multi_gpu and settings.device != "cpu" and "RANK" not in os.environ
    return max(len(gpu_names()), 1) if wanted else 1


def launch(work: Callable[[ProcessGroup], T], count: int) -> T:
    """Run `work`, which must pickle, in `count` processes, and return the leader's result. If one fails, all end."""
    with tempfile.TemporaryDirectory(prefix="lowmem-ranks-") as name:
        folder, level = Path(name), logging.getLogger("lowmem").getEffectiveLevel()
        readers, writers = zip(*(Pipe(duplex=False) for _ in range(count)), strict=True)
        ranks: Any = start_processes(_run_rank, (work, writers, folder, level), count, join=False, start_method="spawn")
        for writer in writers:  # Reading from a rank that has ended then fails, and does not wait.
            writer.close()
        try:
            with receiving(readers) as receive:
                while not ranks.join(0):
                    receive(_POLL_SECONDS)
        except ProcessException as error:
            faults = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("fault*"))]
            died = f"One of the training processes has died. Train again to resume. {str(error).strip()}"
            raise LowmemError(faults[0] if faults else died) from error
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return pickle.loads((folder / "result").read_bytes())


def _run_rank(
    rank: int, work: Callable[[ProcessGroup], Any], pipes: Sequence[Connection], folder: Path, level: int
) -> None:
    count = len(pipes)
    for pipe in (*pipes[:rank], *pipes[rank + 1 :]):
        pipe.close()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if sys.platform == "linux":  # nothing outside this machine has any business with these sockets
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    logging.getLogger("lowmem").setLevel(max(level, logging.WARNING) if rank else level)
    scheme = "file:///" if sys.platform == "win32" else "file://"
    with sending(pipes[rank], rank), joined_group(scheme + (folder / "rendezvous").as_posix()) as group:
        try:
            result = work(group)
        except (LowmemError, OSError) as error:
            if not isinstance(error, LostRankError):
                (folder / f"fault{rank}").write_text(str(error), encoding="utf-8", errors="replace")
            raise
    if group.is_leader:
        (folder / "result").write_bytes(pickle.dumps(result))
