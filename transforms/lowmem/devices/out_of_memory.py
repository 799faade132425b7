"""Tell a lack of memory from every other error."""

import traceback

import torch

# Torch has a type for its own allocator only. Its libraries allocate too, and say so in these words.
_GPU_MESSAGES = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
# cuDNN says this when no algorithm got its workspace, but also when it is broken or lacks that type or shape.
_NO_ENGINE_MESSAGES = ("unable to find an engine to execute this computation", "Unable to find a valid cuDNN algorithm")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` says that a GPU was full."""
    return any(
        isinstance(each, torch.OutOfMemoryError) or any(text in str(each) for text in _GPU_MESSAGES)
        for each in _with_causes(error)
    )


def calls_for_step_down(error: BaseException) -> bool:
    """Return whether the work may succeed with less of the GPU, or without it."""
    has_no_engine = any(text in str(each) for each in _with_causes(error) for text in _NO_ENGINE_MESSAGES)
    return has_no_engine or is_out_of_memory(error)


def original_message(error: BaseException) -> str:
    """Return the message of the error's first cause, which is torch's own, on one line."""
    return " ".join(str([error, *_with_causes(error)][-1]).split())


def _with_causes(error: BaseException | None) -> list[RuntimeError]:
    """List a RuntimeError and its causes. MONAI's `Compose` wraps a transform's error in a RuntimeError."""
    return [error, *_with_causes(error.__cause__)] if isinstance(error, RuntimeError) else []


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def drop_locals(error: BaseException) -> None:
    """Free the tensors that the frames of `error` would hold for as long as someone keeps it."""
    seen: list[BaseException] = [error]
    for each in seen:
        traceback.clear_frames(each.__traceback__)
        seen += [link for link in (each.__cause__, each.__context__) if link and link not in seen]
