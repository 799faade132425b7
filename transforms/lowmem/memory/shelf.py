"""A place to put tensors down for a while, in memory up to a limit and on disk beyond it."""

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import IO

import torch


class Shelf:
    """Use it as a context manager. Its file has no name, so not even a killed process leaves one behind."""

    def __init__(self, limit_bytes: int, folder: Path) -> None:
        self._room = limit_bytes
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._held: dict[Hashable, torch.Tensor] = {}
        self._spilled: dict[Hashable, tuple[torch.Size, torch.dtype, torch.device]] = {}
        self._slots: dict[Hashable, range] = {}  # the bytes of the file that a key reuses
        self._file_bytes = 0

    def __enter__(self) -> "Shelf":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        if self._file:
            self._file.close()

    def put(self, key: Hashable, tensor: torch.Tensor) -> None:
        """Keep a copy of `tensor`."""
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._held[key] = tensor.clone(memory_format=torch.contiguous_format)
            return
        if len(self._slots.get(key, ())) < tensor.nbytes:
            self._slots[key] = range(self._file_bytes, self._file_bytes + tensor.nbytes)
            self._file_bytes += tensor.nbytes
        try:
            # Plain reads and writes, since the pages of a mapped file count as the process's memory.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(self._slots[key].start)
            self._file.write(tensor.cpu().contiguous().numpy().data)
        except OSError as error:
            raise OSError(
                f"Cannot write scratch data to {self._folder} ({error}). Free some space, or set 'cache_dir'."
            ) from error
        self._spilled[key] = (tensor.shape, tensor.dtype, tensor.device)

    def take(self, key: Hashable) -> torch.Tensor:
        """Give back what was put under `key`, on the device that it came from, and forget it."""
        if key in self._held:
            tensor = self._held.pop(key)
            self._room += tensor.nbytes
            return tensor
        shape, dtype, device = self._spilled.pop(key)
        assert self._file is not None
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(self._slots[key].start)
        self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
        return tensor.to(device)
