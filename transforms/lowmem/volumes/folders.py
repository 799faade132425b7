"""List the files in a tree of folders without opening them, and describe lists of files to the user."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lowmem.utils.text import list_text
from lowmem.volumes.formats.registry import FORMATS
from lowmem.volumes.names import DETACHED, extension_of, is_hidden, split_name

_DATA_EXTENSIONS = {extension for row in FORMATS for extension in row.data_extensions}
_EXAMPLES, _CHOICES = 3, 30


@dataclass
class Tree:
    """A tree lists the files below a folder, apart from hidden ones such as macOS's `._scan.nii.gz`."""

    volumes: list[Path] = field(default_factory=list)  # the files with the extension of a format
    others: dict[Path, list[Path]] = field(default_factory=dict)  # the rest, by folder. They may be DICOM.
    closed: list[Path] = field(default_factory=list)  # the folders that may not be listed

    @classmethod
    def of(cls, folder: Path, entries: Iterable[Path] | None = None) -> "Tree":
        """Walk `folder`, or only its children `entries` if they are given."""
        tree = cls()
        children = _children(folder) if entries is None else [(path, path.is_dir()) for path in entries]
        pending = [(folder, children, {folder.resolve()})]
        while pending:
            parent, children, ancestors = pending.pop()
            shown = sorted((path, is_folder) for path, is_folder in children if not is_hidden(path.name, not is_folder))
            tree._add(parent, [path for path, is_folder in shown if not is_folder])
            for path in (path for path, is_folder in reversed(shown) if is_folder):
                try:
                    if (target := path.resolve()) not in ancestors:  # a link may lead back up
                        pending.append((path, _children(path), ancestors | {target}))
                except OSError:  # such as lost+found
                    tree.closed.append(path)
        return tree

    def _add(self, folder: Path, files: list[Path]) -> None:
        volumes = [path for path in files if extension_of(path)]
        self.volumes += volumes
        stems = [split_name(path)[0].lower() for path in volumes if extension_of(path) in DETACHED]
        data = {stem + extension for stem in stems for extension in _DATA_EXTENSIONS}
        if others := [path for path in files if not extension_of(path) and path.name.lower() not in data]:
            self.others[folder] = others


def _children(folder: Path) -> list[tuple[Path, bool]]:
    """Return each child and whether it is a folder. Pipes and devices are left out, since reading them could hang."""
    with os.scandir(folder) as entries:
        kept = (entry for entry in entries if entry.is_dir() or entry.is_file() or not Path(entry).exists())
        return [(folder / entry.name, entry.is_dir()) for entry in kept]


def left_out_messages(left_out: Iterable[tuple[str, Path]]) -> list[str]:
    """Return one sentence for each reason in these (reason, path) pairs of files that were left out."""
    by_reason: dict[str, list[str]] = {}
    for reason, path in left_out:
        by_reason.setdefault(reason, []).append(str(path))
    return [f"Left out as {reason}: {list_text(paths, _EXAMPLES)}." for reason, paths in by_reason.items()]


def lines_to_choose_from(summaries: Mapping[Path, str]) -> str:
    """Return a line for each scan's path, with its summary if it has one."""
    lines = [f"  {path} ({summary})" if summary else f"  {path}" for path, summary in summaries.items()]
    return "\n".join(lines[:_CHOICES]) + (f"\n  and {len(lines) - _CHOICES} more" if len(lines) > _CHOICES else "")
