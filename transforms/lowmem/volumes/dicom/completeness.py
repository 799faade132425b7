"""Account for every file beside a stack, so that a missing slice gives an error or a note and never a short mask."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowmem.volumes.dicom.headers import BLANK, NOT_A_SLICE, FileInfo
from lowmem.volumes.dicom.phases import SAME_POSITION_MM, slice_heights
from lowmem.volumes.dicom.stacks import Stack, stacks_by_series

LeftOut = list[tuple[str, Path]]  # the reason and the path of each file that is part of no scan

_MARKERS = ("lockfile", "version", "readme")  # some exports put such files beside the slices


def checked_stacks(files: Sequence[FileInfo]) -> tuple[list[Stack], LeftOut]:
    """Return the stacks that these files make up, and the files that are part of none."""
    by_series = stacks_by_series([frame for file in files for frame in file.frames])
    stacks = [_check_against_series(stack, series) for series in by_series for stack in series]
    stacks = [stack for stack in stacks if not stack.frames[0].is_screenshot]
    in_folder = Counter(folder for stack in stacks for folder in stack.folders)
    kept = [stack for stack in stacks if len(stack.frames) > 1 or in_folder[stack.frames[0].path.parent] == 1]

    sorted_files, used = ({frame.path for stack in some for frame in stack.frames} for some in (stacks, kept))
    left_out = []
    for file in (file for file in files if file.path not in used):
        reason = "a single slice beside other images" if file.path in sorted_files else "a copy of another slice"
        reason = NOT_A_SLICE if file.frames and file.frames[0].is_screenshot else reason
        left_out.append((reason if file.frames else file.reason or "damaged DICOM", file.path))

    uids_in: dict[Path, set[str]] = {}
    for file in (file for file in files if file.frames):
        uids_in.setdefault(file.path.parent, set()).add(file.frames[0].series.uid)
    unread = [file for file in files if file.fault or file.is_unknown]
    return [_check_against_unread(stack, unread, uids_in) for stack in kept] if unread else kept, left_out


def _check_against_series(stack: Stack, series: list[Stack]) -> Stack:
    """Return `stack` with a fault or with notes for the other frames of its series that lie in its folders."""
    if len(stack.frames) == 1 or stack.fault:
        return stack
    first, folders = stack.frames[0], stack.folders
    others = [other for other in series if other is not stack and other.frames[0].path.parent in folders]
    notes = list(stack.notes)
    for other in others:
        if _is_damaged_part(other, stack):
            fault = (
                f"{other.frames[0].path} and {first.name} differ in size, spacing or orientation, or only one has a "
                f"position. Export the series again, or move {other.frames[0].path.name} away if it is no slice of it."
            )
            return replace(stack, fault=fault)
    if beyond := next((other for other in others if len(other.frames) > 1 and _distance_beyond(other, stack)), None):
        notes.append(
            f"The series in {first.path.parent} goes on beyond this scan, in slices such as {beyond.frames[0].name} "
            "that make a scan of their own."
        )
    if strays := [other.frames[0].name for other in others if len(other.frames) == 1]:
        names = ", ".join(strays[:3]) + (", ..." if len(strays) > 3 else "")
        notes.append(f"{len(strays)} image(s) of the series in {first.path.parent} fit no volume: {names}.")
    return replace(stack, notes=tuple(notes))


def _is_damaged_part(other: Stack, stack: Stack) -> bool:
    """Return True if `other` looks like slices of `stack` with damaged tags, and not like a reference image."""
    first, other_first = stack.frames[0], other.frames[0]
    if (first.position is None, first.is_oriented) != (other_first.position is None, other_first.is_oriented):
        return first.pixels.size == other_first.pixels.size
    if len(other.frames) > 1 or first.position is None:
        return False
    return 0 < _distance_beyond(other, stack) < 1.5 * np.diff(slice_heights(stack.frames)).max()


def _distance_beyond(other: Stack, stack: Stack) -> float:
    """Return how far `other` reaches past an end of `stack`, in mm. It is 0 unless their slices are parallel."""
    first, other_first = stack.frames[0], other.frames[0]
    if first.position is None or other_first.position is None or abs(first.normal @ other_first.normal) < 0.99:
        return 0.0
    ends, other_ends = (slice_heights([one.frames[0], one.frames[-1]], first.normal) for one in (stack, other))
    distance = float(max(ends.min() - other_ends.min(), other_ends.max() - ends.max()))
    # Phases may be offset by less than a slice.
    least = SAME_POSITION_MM if len(other.frames) == 1 else np.ptp(ends) / (len(stack.frames) - 1)
    return distance if distance >= least else 0.0


def _check_against_unread(stack: Stack, unread: list[FileInfo], uids_in: Mapping[Path, set[str]]) -> Stack:
    """Return `stack` with a fault if one of the `unread` files may be its slice."""
    folders, uid = stack.folders, stack.series_uid
    siblings = set(map(sibling_key, folders)) if len(folders) > 1 else set()
    patterns = {_name_pattern(frame.path) for frame in stack.frames}
    lengths = {(len(frame.path.name), frame.path.suffix) for frame in stack.frames}
    for file in unread:
        path, folder = file.path, file.path.parent
        is_beside = folder in folders or (folder not in uids_in and sibling_key(folder) in siblings)
        if file.fault:
            # In another folder with this UID it is part of a copy, or of another scan.
            is_by_uid = file.series_uid == uid and (is_beside or uid not in uids_in.get(folder, ()))
            may_belong = is_by_uid if uid and file.series_uid else is_beside
            if may_belong:
                fault = f"{file.fault} If it is no slice of this series, move it away."
                return replace(stack, fault=fault, unreadable=path)
            continue
        is_blank_like = file.reason == BLANK and (len(path.name), path.suffix) in lengths
        if is_beside and path.name.lower() not in _MARKERS and (is_blank_like or _name_pattern(path) in patterns):
            fault = (
                f"{path} is named like the slices beside it, but is {file.reason}. "
                "Copy the series again, or move that file away if it is no slice."
            )
            return replace(stack, fault=fault, unreadable=path)
    return stack


def sibling_key(folder: Path) -> tuple[Path, str]:
    """Return a key that is equal for the numbered folders over which an export has spread one series."""
    return folder.parent, _name_pattern(folder)


def _name_pattern(path: Path) -> str:
    """Return the name without its decimal or hexadecimal numbers, which the files of a series have in common."""
    return re.sub(r"#[#.-]*#", "#", re.sub(r"[0-9a-f]{6,}|[0-9]+", "#", path.name.lower()))
