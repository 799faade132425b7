"""A place to put tensors down for a while: on the card and in RAM up to a limit each, and on disk beyond them."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import IO

import torch


class Shelf:
    """Use it as a context manager. Its file has no name, so not even a killed process leaves one behind."""

    def __init__(self, limit_bytes: int, folder: Path, card_limit_bytes: int = 0) -> None:
        # Both by whether they are RAM's.
        self._limits = {True: limit_bytes, False: card_limit_bytes}
        self._used = {True: 0, False: 0}
        self._held: dict[Hashable, torch.Tensor] = {}
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._spilled: dict[Hashable, tuple[int, torch.Size, torch.dtype]] = {}  # with its place in the file
        self._gaps: dict[int, list[int]] = defaultdict(list)  # places that can be used again, by their size
        self._file_bytes = 0

    def __enter__(self) -> "Shelf":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        if self._file:
            self._file.close()

    def put(self, key: Hashable, tensor: torch.Tensor) -> None:
        """Keep a copy of `tensor`, in place of what `key` held."""
        self.drop(key)
        if self._has_room(tensor.is_cpu, tensor):
            self._hold(key, tensor.clone(memory_format=torch.contiguous_format))
        else:
            self._put_on_host(key, tensor.contiguous().cpu())

    def get(self, key: Hashable) -> torch.Tensor:
        """What was put under `key`, on the card or on the CPU. Do not change it."""
        if key in self._held:
            return self._held[key]
        place, shape, dtype = self._spilled[key]
        assert self._file is not None
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(place)
        self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
        return tensor

    def drop(self, key: Hashable) -> None:
        if key in self._held:
            tensor = self._held.pop(key)
            self._used[tensor.is_cpu] -= tensor.nbytes
        elif key in self._spilled:
            place, shape, dtype = self._spilled.pop(key)
            self._gaps[shape.numel() * dtype.itemsize].append(place)

    def restrict(self, limit_bytes: int, card_limit_bytes: int) -> None:
        """Lower the limits, and move on what no longer fits. This needs no memory on the card."""
        self._limits = {True: min(limit_bytes, self._limits[True]), False: min(card_limit_bytes, self._limits[False])}
        for key in list(self._held):
            tensor = self._held[key]
            if self._used[tensor.is_cpu] > self._limits[tensor.is_cpu]:
                tensor = tensor.cpu()
                self.drop(key)
                self._put_on_host(key, tensor)

    def _has_room(self, in_ram: bool, tensor: torch.Tensor) -> bool:
        return self._used[in_ram] + tensor.nbytes <= self._limits[in_ram]

    def _hold(self, key: Hashable, tensor: torch.Tensor) -> None:
        self._held[key] = tensor
        self._used[tensor.is_cpu] += tensor.nbytes

    def _put_on_host(self, key: Hashable, tensor: torch.Tensor) -> None:
        if self._has_room(True, tensor):
            self._hold(key, tensor)
            return
        gaps = self._gaps[tensor.nbytes]
        place = gaps.pop() if gaps else self._file_bytes
        self._file_bytes = max(self._file_bytes, place + tensor.nbytes)
        try:
            # Plain reads and writes, since the pages of a mapped file count as the process's memory.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(place)
            self._file.write(tensor.numpy().data)
        except OSError as error:
            raise OSError(
                f"Cannot write scratch data to {self._folder} ({error}). Free some space, or set 'cache_dir'."
            ) from error
        self._spilled[key] = (place, tensor.shape, tensor.dtype)
