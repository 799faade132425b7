"""Take the names of the user, the host and their folders out of text that will be made public."""

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_SLASH = r"[\\/]+"  # A message may quote a Windows path with its backslashes doubled.
_NAME = r"""[^\s\\/'"`:,;()<>…]+"""
# A folder's name may be any words, as long as a further part of the path follows. In doubt, too much is taken out.
_FOLDER = r"""[^\\/"`:<>…\n]*[^\s\\/'"`:<>…]"""
_PATH = re.compile(rf"(?<![\w/])(?<!http:)(?<!https:)(?:[A-Za-z]:|~|…)?{_SLASH}(?:{_FOLDER}{_SLASH})*({_NAME})")
# Under WSL, the folder of the user in Windows has a name that Linux does not know.
_HOME = re.compile(rf"({_SLASH}(?:Users|home){_SLASH}){_FOLDER}(?=[\s\\/'\"`:]|$)")


def redact(text: str) -> str:
    """Shorten each path to its last part, and replace the user's and the host's names."""
    for folder in sorted(_folders(), key=len, reverse=True):
        parts = re.split(_SLASH, folder)
        if len(parts) > 1 and parts[-1]:  # The root of a disk names nobody.
            text = re.sub(rf"(?<![\w:/]){_SLASH.join(map(re.escape, parts))}(?![\w-])", "…", text, flags=re.IGNORECASE)
    text = _PATH.sub(r"…/\1", _HOME.sub(r"\1user", text))
    for name, stand_in in sorted(_names().items(), key=lambda item: -len(item[0])):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text, flags=re.IGNORECASE)
    return text


def _folders() -> set[str]:
    """Return the folders that a message may name. Knowing them finds their ends, whatever is in their names."""
    folders = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])}
    for find in (Path.home, Path.cwd, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            folders.add(str(find()))
    return folders | {os.path.realpath(folder) for folder in folders}


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = dict.fromkeys([host, host.partition(".")[0]], "<host>")
    for find in (getpass.getuser, lambda: Path.home().name):
        with suppress(OSError, KeyError, RuntimeError, ImportError):  # A container may have no account for the user.
            names[find()] = "<user>"
    return {name: stand_in for name, stand_in in names.items() if name}
