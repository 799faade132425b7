"""Tell a lack of memory from every other error."""

import traceback

import torch

# Torch has a type for its own allocator only. Its libraries allocate too, and say so in these words.
_CARD_MESSAGES = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    # What is left of the error when no convolution algorithm could get its workspace.
    "unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether a card was full. MONAI's `Compose` wraps a transform's error in a RuntimeError, so causes count."""
    if not isinstance(error, RuntimeError):
        return False
    is_full = isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _CARD_MESSAGES)
    return is_full or is_out_of_memory(error.__cause__)


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def drop_locals(error: BaseException) -> None:
    """Free the tensors that the frames of `error` would hold for as long as someone keeps it."""
    seen: list[BaseException] = [error]
    for each in seen:
        traceback.clear_frames(each.__traceback__)
        seen += [link for link in (each.__cause__, each.__context__) if link and link not in seen]
