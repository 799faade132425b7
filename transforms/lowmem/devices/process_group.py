"""Join the processes of one job under `torchrun`. A group of one sends nothing, so one path serves both cases."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lowmem.devices.out_of_memory import is_out_of_memory
from lowmem.errors import LowmemError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A rank may wait hours for another one's scan. So it is the heartbeat that notices a dead rank, not a timeout.
_LONGEST_WAIT = timedelta(days=7)
SILENCE_SECONDS = 120.0
_jobs = itertools.count()


class LostRankError(LowmemError):
    """Another process of the job has failed or cannot be reached."""


@dataclass(frozen=True)
class ProcessGroup:
    """This is one rank's view of a job's processes. All ranks must call the collective methods in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this host
    local_size: int = 1
    gloo: Any = None  # torch's own group, on the back end that needs no GPU
    store: Any = None

    @property
    def is_leader(self) -> bool:
        """Return whether this is rank 0, which alone reads and writes the model's folder."""
        return self.rank == 0

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def take_device(self, device: str) -> str:
        """Return this rank's value of `device`. Its GPU becomes CUDA's default, so that it takes nothing on GPU 0."""
        if self.local_size == 1 or device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
            return device
        if ":" in device:
            raise LowmemError(
                f"device cannot be {device!r} for {self.local_size} processes, which need a GPU each. "
                "Use 'auto', and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if self.local_rank < torch.cuda.device_count():
            torch.cuda.set_device(self.local_rank)
        return f"cuda:{self.local_rank}"

    def gather(self, value: T) -> list[T]:
        """Return the `value` of every rank, in the order of the ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self.communicating():
                dist.all_gather_object(values, value, self.gloo)
        return values

    def broadcast(self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0 only, and return its result on every rank."""
        box: list[Any] = [make() if self.is_leader else None]
        if self.size > 1:
            with self.communicating():
                dist.broadcast_object_list(box, 0, self.gloo)
        return box[0]

    def sum_of_others(self, value: torch.Tensor) -> torch.Tensor:
        """Sum the `value` of every rank but this one. It must be on the CPU."""
        values = [torch.empty_like(value) for _ in range(self.size)]
        with self.communicating():
            dist.all_gather(values, value, self.gloo)
        values[self.rank].zero_()
        return torch.stack(values).sum(dim=0)

    def group_for(self, device: torch.device) -> Any:
        """Return a torch group on NCCL if every rank can use that, and else on gloo. Windows has no NCCL."""
        if not all(self.gather(device.type == "cuda" and dist.is_nccl_available())):
            return self.gloo
        torch.cuda.set_device(device)
        with self.communicating():
            return dist.new_group(backend="nccl", timeout=_LONGEST_WAIT)

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Turn the failure of a collective call in the block into a `LostRankError`."""
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            lost = f"Another process of this job is gone, or cannot be reached ({error})."
            raise LostRankError(self._reported_fault() or lost) from error

    def _reported_fault(self) -> str:
        with suppress(RuntimeError):  # The store may have gone with the rank that failed.
            if self.store.check(["fault"]):
                return self.store.get("fault").decode()
        return ""


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def joined_group(meeting: str = "env://") -> Iterator[ProcessGroup]:
    """Join the group that `torchrun`'s variables describe, or a group of one. All ranks leave the block together."""
    size, rank = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK")
    if size == 1 or rank is None:
        yield SINGLE_PROCESS
        return
    gloo: Any
    with ExitStack() as stack:
        try:
            store, *_ = next(dist.rendezvous(meeting, int(rank), size))
            store = dist.PrefixStore(f"lowmem/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_jobs)}", store)
            stack.enter_context(_heartbeat(store, int(rank), size))
            if dist.is_initialized():  # The caller's own program has a group already.
                gloo = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
            else:
                dist.init_process_group("gloo", store=store, rank=int(rank), world_size=size, timeout=_LONGEST_WAIT)
                gloo = dist.group.WORLD
        except (RuntimeError, ValueError) as error:
            raise LowmemError(f"The {size} processes that WORLD_SIZE names cannot meet ({error}).") from error
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        group = ProcessGroup(int(rank), size, *local, gloo, store)
        try:
            yield group
        except Exception as error:
            with suppress(RuntimeError):
                if not isinstance(error, LostRankError):
                    store.compare_set("fault", "", f"Rank {rank} failed: {error}")
            raise
        group.gather(None)
        # An error skips this: NCCL would wait for the other ranks to do the same, while they wait for this one.
        dist.destroy_process_group(gloo)


@contextmanager
def _heartbeat(store: Any, rank: int, size: int) -> Iterator[None]:
    """End this process once the next rank falls silent, as one does that has failed, or whose host is unplugged.

    A process that dies closes its sockets, which gloo notices at once. NCCL does not, and no call that waits for
    another rank can be interrupted.
    """
    over, watched = threading.Event(), (rank + 1) % size
    heard = [time.monotonic() + 4 * SILENCE_SECONDS]  # Hosts are started one after another.

    def beat() -> None:
        last = 0
        with suppress(RuntimeError):
            while not over.wait(SILENCE_SECONDS / 60):
                store.add(f"beat{rank}", 1)
                if (count := store.add(f"beat{watched}", 0)) != last:
                    last, heard[0] = count, time.monotonic()

    def watch() -> None:  # It has its own thread, since the store may be on the silent host.
        while not over.wait(SILENCE_SECONDS / 60):
            if time.monotonic() - heard[0] > SILENCE_SECONDS:
                logger.error("Rank %d has been silent for %.0f s, so rank %d ends.", watched, SILENCE_SECONDS, rank)
                os._exit(1)

    for job in (beat, watch):
        threading.Thread(target=job, name=f"lowmem-{job.__name__}", daemon=True).start()
    try:
        yield
    finally:
        over.set()
