"""Keep tensors for a while: on the GPU and in RAM up to a limit each, and on disk beyond those limits."""

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import torch

from lowmem.devices.transfers import download
from lowmem.errors import DiskError
from lowmem.utils.disk import DISK_ADVICE


@dataclass(frozen=True)
class _Slot:
    start: int
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def size(self) -> int:
        """Round `nbytes` up by at most a sixteenth, so that tensors of nearly one size can reuse each other's slots."""
        step = 2 ** max(self.nbytes.bit_length() - 5, 4)
        return -(-self.nbytes // step) * step


class SpillBuffer(AbstractContextManager["SpillBuffer"]):
    """This context manager keeps tensors by key. Its file has no name, so even a killed process leaves none behind.

    Tensors off the GPU lie in one row of slots, which starts in one block of RAM and goes on in the file.
    Allocated one by one, these long-lived tensors would riddle the heap with holes as large as themselves.
    """

    def __init__(self, limit_bytes: int, folder: Path, gpu_limit_bytes: int = 0) -> None:
        self._gpu_bytes, self._gpu_limit = 0, gpu_limit_bytes
        self._on_gpu: dict[Hashable, torch.Tensor] = {}
        self._ram = torch.empty(limit_bytes, dtype=torch.uint8)
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._slots: dict[Hashable, _Slot] = {}
        self._gaps: dict[int, list[int]] = defaultdict(list)  # by size, a heap of the starts of free slots
        self._end = 0

    def __exit__(self, *_: object) -> None:
        self._on_gpu.clear()
        self._ram = torch.empty(0, dtype=torch.uint8)
        if self._file:
            with suppress(OSError):  # Closing retries a failed write, which has been reported already.
                self._file.close()

    def put(self, key: Hashable, tensor: torch.Tensor) -> None:
        """Keep a copy of `tensor`, in place of what `key` held."""
        with self.filling(key, tensor.shape, tensor.dtype, tensor.device) as place:
            place.copy_(tensor)

    @contextmanager
    def filling(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Iterator[torch.Tensor]:
        """Yield an empty tensor to fill, which `key` holds once the block ends. If there is room, it needs no copy.

        A tensor that has to leave the GPU is held from the time that `download` says.
        """
        self.drop(key)
        if device.type == "cpu":
            slot = self._slots[key] = self._free_slot(torch.Size(shape), dtype)
            if self._is_in_ram(slot):
                yield self._in_ram(slot)
            else:
                yield (tensor := torch.empty(shape, dtype=dtype))
                self._write(slot, tensor)
        elif (tensor := torch.empty(shape, dtype=dtype, device=device)).nbytes + self._gpu_bytes <= self._gpu_limit:
            self._on_gpu[key] = tensor
            self._gpu_bytes += tensor.nbytes
            yield tensor
        else:
            yield tensor
            download(tensor, partial(self._keep, key))

    def get(self, key: Hashable) -> torch.Tensor:
        """Return the tensor under `key`, on the GPU or the CPU. Do not change it, or use it after it is dropped."""
        if key in self._on_gpu:
            return self._on_gpu[key]
        slot = self._slots[key]
        if self._is_in_ram(slot):
            return self._in_ram(slot)
        assert self._file is not None
        tensor = torch.empty(slot.shape, dtype=slot.dtype)
        self._file.seek(slot.start)
        self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
        return tensor

    def drop(self, key: Hashable) -> None:
        if key in self._on_gpu:
            self._gpu_bytes -= self._on_gpu.pop(key).nbytes
        elif slot := self._slots.pop(key, None):
            heapq.heappush(self._gaps[slot.size], slot.start)

    def restrict(self, limit_bytes: int, gpu_limit_bytes: int) -> None:
        """Lower the limits, and move what no longer fits to RAM or to disk. This needs no memory on the GPU."""
        if limit_bytes < len(self._ram):
            for slot in filter(self._is_in_ram, self._slots.values()):
                if slot.start + slot.size > limit_bytes:
                    self._write(slot, self._in_ram(slot))
            self._ram = self._ram[:limit_bytes].clone()
        self._gpu_limit = min(self._gpu_limit, gpu_limit_bytes)
        while self._gpu_bytes > self._gpu_limit:
            key = next(iter(self._on_gpu))
            self._keep(key, self._on_gpu[key].cpu())

    def _keep(self, key: Hashable, in_ram: torch.Tensor) -> None:
        self.drop(key)
        slot = self._slots[key] = self._free_slot(in_ram.shape, in_ram.dtype)
        if self._is_in_ram(slot):
            self._in_ram(slot).copy_(in_ram)
        else:
            self._write(slot, in_ram)

    def _free_slot(self, shape: torch.Size, dtype: torch.dtype) -> _Slot:
        slot = _Slot(self._end, shape, dtype)
        if gaps := self._gaps[slot.size]:
            slot = _Slot(heapq.heappop(gaps), shape, dtype)
        self._end = max(self._end, slot.start + slot.size)
        return slot

    def _is_in_ram(self, slot: _Slot) -> bool:
        return slot.start + slot.size <= len(self._ram)

    def _in_ram(self, slot: _Slot) -> torch.Tensor:
        return self._ram[slot.start : slot.start + slot.nbytes].view(slot.dtype).view(slot.shape)

    def _write(self, slot: _Slot, tensor: torch.Tensor) -> None:
        try:
            # The file is not mapped, since its pages would then count as the process's memory.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(slot.start)
            self._file.write(tensor.numpy().data)
            self._file.flush()
        except OSError as error:
            raise DiskError(f"Cannot write scratch data to {self._folder} ({error}). {DISK_ADVICE}") from error
