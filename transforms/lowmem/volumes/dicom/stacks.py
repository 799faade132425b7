"""Sort frames into stacks, by series, patient, orientation, folder and phase. Most series are one stack."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowmem.volumes.dicom import phases
from lowmem.volumes.dicom.headers import Frame
from lowmem.volumes.dicom.phases import ByPosition, group_by_position, grouped, without_copies
from lowmem.volumes.dicom.slice_spacing import distance_from_line, tolerance_in_plane


@dataclass(frozen=True)
class Stack:
    """A stack is the frames of one volume, with what was noticed while they were sorted."""

    frames: tuple[Frame, ...]  # in order along their normal, if they have positions
    phase: str = ""  # which of its series' volumes it is
    fault: str = ""  # why it must not be read
    notes: tuple[str, ...] = ()
    unreadable: Path | None = None  # a file that may be one of its slices

    @property
    def folders(self) -> frozenset[Path]:
        files = {frame.path for frame in self.frames} | ({self.unreadable} if self.unreadable else set())
        return frozenset(path.parent for path in files)

    @property
    def series_uid(self) -> str:
        """Return the UID that the frames share, or an empty text."""
        uids = {frame.series.uid for frame in self.frames} - {""}
        return uids.pop() if len(uids) == 1 else ""

    @property
    def study(self) -> str:
        """Return the study that the frames share, or an empty text."""
        return self.frames[0].study if self.frames[0].study == self.frames[-1].study else ""


def stacks_by_series(frames: list[Frame]) -> list[list[Stack]]:
    """Return the stacks of each series, without copies of frames or a second slice where acquisitions meet."""
    return [
        [stack for plane in _by_orientation(part) for places in _by_folder(plane) for stack in _make_stacks(places)]
        for series in _by_series(frames)
        for part in _by_patient(series)
    ]


def _by_series(frames: list[Frame]) -> list[list[Frame]]:
    """Group by series UID, or by the other tags and the folder where an anonymiser removed it or made it unique."""
    uid_counts, study_counts = Counter(f.series.uid for f in frames), Counter(f.study for f in frames)

    def shared_uid(frame: Frame) -> str:
        return frame.series.uid if uid_counts[frame.series.uid] > 1 else ""

    def other_tags(frame: Frame) -> Hashable:
        return frame.series[1:], frame.study if study_counts[frame.study] > 1 else "", frame.path.parent

    uids = {other_tags(alike[0]): set(map(shared_uid, alike)) - {""} for alike in grouped(frames, other_tags)}

    def key(frame: Frame) -> Hashable:
        if not frame.series.uid and len(beside := uids[other_tags(frame)]) == 1:
            return next(iter(beside))
        return shared_uid(frame) or other_tags(frame)

    series = []
    for group in grouped(frames, key):
        has_own_uids = all(frame.series.uid and not shared_uid(frame) for frame in group)
        is_repeated = group[0].position is not None and len({frame.position for frame in group}) < len(group)
        series += [[frame] for frame in group] if has_own_uids and is_repeated else [group]
    return series


def _by_patient(frames: list[Frame]) -> list[list[Frame]]:
    """Split patients to whom an anonymiser gave one series UID, but not files with an empty or a unique PatientID."""
    patients = grouped(frames, lambda frame: frame.series.patient)
    return patients if sum(len(part) > 1 and part[0].series.patient != "" for part in patients) > 1 else [frames]


def _by_orientation(frames: list[Frame]) -> list[list[Frame]]:
    """Group the frames that have one size, spacing and orientation, up to rounding."""
    groups: list[list[Frame]] = []
    for equal in grouped(frames, lambda frame: (frame.pixels.size, frame.position is None, frame.axes)):
        for group in groups:
            new, known = equal[0], group[0]
            if (
                new.pixels.size == known.pixels.size
                and (new.position is None) == (known.position is None)
                and np.abs(np.subtract(new.axes, known.axes)).max() < 1e-3 * np.abs(known.axes).max()
            ):
                group += equal
                break
        else:
            groups.append(equal)
    return groups


def _by_folder(frames: list[Frame]) -> list[ByPosition]:
    """Group by folder and then by position. Folders over which an export has spread one series stay together."""
    folders = sorted(grouped(frames, lambda frame: frame.path.parent), key=len, reverse=True)
    are_copies = len({frozenset((frame.instance_uid, frame.position) for frame in part) for part in folders}) == 1
    if not are_copies and frames[0].position is not None:
        by_position = without_copies(group_by_position([frame for part in folders for frame in part]))
        if _continue_each_other(by_position):
            return [by_position]
    return [without_copies(group_by_position(part)) for part in folders]


def _continue_each_other(by_position: ByPosition) -> bool:
    """Return True if the folders of these frames hold parts of one series, and not different scans with one UID."""
    frames = [frame for place in by_position for frame in place]
    folders = grouped(frames, lambda frame: frame.path.parent)
    if len(folders) == 1:
        return True
    positions = np.array([place[0].position for place in by_position])
    is_in_line = distance_from_line(positions) <= tolerance_in_plane(frames[0].axes)
    each_counts_anew = all(len(part) > 1 and _has_unique_numbers(part) for part in folders)
    share_positions = any(len({frame.path.parent for frame in place}) > 1 for place in by_position)
    return is_in_line and (_has_unique_numbers(frames) or not (each_counts_anew or share_positions))


def _has_unique_numbers(frames: list[Frame]) -> bool:
    return len({(frame.number, frame.index) for frame in frames}) == len(frames)


def _make_stacks(by_position: ByPosition) -> list[Stack]:
    folder = by_position[0][0].path.parent
    if (volumes := phases.split_phases(by_position)) is None:
        first, second, *_ = max(by_position, key=len)
        fault = (
            f"{folder} has two different slices at one position, {first.name} and {second.name}, and no tag sorts "
            "them into whole volumes. Give each volume a folder of its own."
        )
        return [Stack(tuple(frame for place in by_position for frame in place), fault=fault)]
    if len(volumes) > 1 and (joined := phases.join_acquisitions(volumes)):
        note = f"The acquisitions in {folder} each have a slice where they meet. One of each such pair is left out."
        return [Stack(tuple(joined), notes=(note,))]
    return [Stack(tuple(frames), phase) for phase, frames in volumes.items()]
