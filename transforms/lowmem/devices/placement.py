"""Describe where and how a job computes."""

from dataclasses import dataclass, replace

import torch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    network: torch.device
    work: torch.device  # preprocessing, blending and restoring in Run; augmentation in Train
    batch: int = 1  # the patches that the network takes at once
    precision: str = "fp32"
    checkpointing: bool = False
    copy_stream: bool = False  # With only the network on a GPU, an output goes to RAM while the next is computed.
    cpu_backend: str = "torch"  # what runs the network of a Run, whenever that is on the CPU

    @property
    def backend(self) -> str:
        return self.cpu_backend if self.network == CPU else "torch"

    def step_down(self, may_checkpoint: bool = False) -> "Placement | None":
        """Return the next step down, which takes less memory. Plans and fallbacks take the same steps."""
        if may_checkpoint and not self.checkpointing:
            return replace(self, checkpointing=True)
        if self.batch > 1:
            return replace(self, batch=(self.batch + 1) // 2)
        if self.copy_stream:
            return replace(self, copy_stream=False)
        if self.work != CPU:
            return replace(self, work=CPU)
        if self.network != CPU:
            return replace(self, network=CPU, precision="fp32")
        if self.cpu_backend != "torch":
            return replace(self, cpu_backend="torch")
        return None

    def change_to(self, other: "Placement") -> str:
        """Describe the change to `other`, in words that can follow 'going on with'."""
        if other.network != self.network:
            return "the network on the CPU, which is slower"
        changes = {
            "checkpointing": other.checkpointing != self.checkpointing,
            f"{other.batch} at a time instead of {self.batch}": other.batch != self.batch,
            "the GPU waiting for each copy to RAM": other.copy_stream != self.copy_stream,
            "only the network on the GPU": other.work != self.work,
            f"backend={other.backend}, which is slower": other.backend != self.backend,
            other.precision: other.precision != self.precision,
        }
        return " and ".join(words for words, changed in changes.items() if changed)
