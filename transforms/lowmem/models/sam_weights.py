"""Find the weights of SAM 2 in a file, in a folder or on the Hugging Face hub, and read them."""

import logging
import os
import re
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import torch

from lowmem.errors import LowmemError
from lowmem.models.torch_files import load_file
from lowmem.utils.progress import cancelled_by
from lowmem.utils.text import list_text

if TYPE_CHECKING:
    from lowmem.networks.sam import Sam

logger = logging.getLogger(__name__)

_SUFFIXES = (".safetensors", ".pt", ".pth")
_USUAL_FILE = "model.safetensors"
_ON_THE_HUB = re.compile(r"(?P<model>\w[\w.-]*/\w[\w.-]*)(/(?P<file>\w[\w./+-]*))?", re.ASCII)


def find_weights(source: str) -> Path | None:
    """Return the file that the setting `sam_weights` names, or None if it has yet to be downloaded."""
    if (path := Path(source)).is_absolute() and path.exists():
        return path / _one_of((file.name for file in path.iterdir()), source) if path.is_dir() else path
    model, file = _on_the_hub(source)
    cached = _hub().try_to_load_from_cache(model, file or _USUAL_FILE)
    return Path(cached) if isinstance(cached, str) else None


def fetch_weights(source: str) -> Path:
    """Return the file that `source` names. The hub is asked only if that file is not in its cache yet."""
    if path := find_weights(source):
        return path
    from lowmem.models.hub_progress import hub_progress

    (model, file), hub = _on_the_hub(source), _hub()
    logger.info("Downloading the weights of SAM 2 from %s on the Hugging Face hub.", model)
    try:
        # The download outlasts a client that hangs up, so that its next Run finds the weights.
        with cancelled_by(threading.Event()), hub_progress(f"Downloading {model}") as bar:
            return Path(hub.hf_hub_download(model, file or _USUAL_FILE, tqdm_class=bar))
    except Exception as error:  # The hub's client, its transport and the disk each have errors of their own.
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise LowmemError(
            f"There is no file or folder {source} here, and {file or _USUAL_FILE} could not be downloaded from "
            f"https://huggingface.co/{model} ({reason}). Save the weights from there, and set 'sam_weights' to their "
            f"file or folder. If they have another name on the hub, set it to {model}/NAME.pt."
        ) from error


def read_network(path: Path) -> "Sam":
    """Build the network for a checkpoint in Meta's format or that of `transformers`. No code in the file is run."""
    from safetensors.torch import load_file as load_safetensors

    from lowmem.networks.sam import Sam

    try:
        if path.suffix.lower() == ".safetensors":
            content: Any = load_safetensors(path)
        else:
            with path.open("rb") as file:
                content = load_file(file, mapped=True)
    except Exception as error:  # Unpickling can raise anything.
        raise LowmemError(
            f"{path} cannot be read as weights ({type(error).__name__}). If its download broke off, delete it and "
            "fetch it again. It may hold nothing but tensors and plain values."
        ) from error
    try:
        return Sam(_tensors_in(content))
    except ValueError as error:
        raise LowmemError(f"{path} is no checkpoint of SAM 2: {error}. Set 'sam_weights' to one that is.") from error


def _tensors_in(content: Any) -> dict[str, torch.Tensor]:
    """Unwrap the tensors from a training's state, and from the prefix that DDP or a wrapping module gives them."""
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    pairs = content.items() if isinstance(content, Mapping) else ()
    return {re.sub(r"^(module\.|model\.)+", "", str(name)): each for name, each in pairs if torch.is_tensor(each)}


def _one_of(names: Iterable[str], folder: str) -> str:
    found = sorted(name for name in names if name.lower().endswith(_SUFFIXES) and not name.startswith("."))
    if _USUAL_FILE in found or len(found) == 1:
        return _USUAL_FILE if _USUAL_FILE in found else found[0]
    holds = f"several files of weights: {list_text(found)}" if found else f"no {', '.join(_SUFFIXES)} file"
    raise LowmemError(f"{folder} holds {holds}. Set 'sam_weights' to the file of SAM 2's weights.")


def _on_the_hub(source: str) -> tuple[str, str | None]:
    """Split OWNER/MODEL or OWNER/MODEL/FILE. Whatever looks like a mistyped path is not sent to the hub."""
    found = _ON_THE_HUB.fullmatch(source)
    if not found or ".." in source or bool(found["file"]) != (PurePosixPath(source).suffix.lower() in _SUFFIXES):
        raise LowmemError(
            f"'sam_weights' names {source}, which is no file or folder. A model on the Hugging Face hub is written "
            "as OWNER/MODEL, or as OWNER/MODEL/FILE.pt."
        )
    return found["model"], found["file"]


def _hub() -> Any:
    """Import the hub's client, and keep it from reporting anything about this machine."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Its downloader, hf-xet, reads this too.
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # Another package may have imported it before.
    return huggingface_hub
