"""Sort the frames of one series and orientation into volumes: drop the copies, and split the phases or echoes."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.dicom.headers import PHASE_TAGS, Frame

T = TypeVar("T")
SAME_POSITION_MM = 0.02

ByPosition = list[list[Frame]]  # the frames at each position (a place), in order along the slice normal
Phases = dict[str, list[Frame]]  # the frames of each volume, by a text such as "EchoNumbers 2"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def slice_heights(frames: Sequence[Frame], normal: np.ndarray | None = None) -> np.ndarray:
    """Return each frame's position along `normal` in mm. By default that is the first frame's slice normal."""
    return np.array([frame.position for frame in frames]) @ (frames[0].normal if normal is None else normal)


def group_by_position(frames: Sequence[Frame]) -> ByPosition:
    if frames[0].position is None:
        return grouped(frames, lambda frame: (frame.location, frame.number, frame.index))
    heights = slice_heights(frames)
    order = np.argsort(heights, kind="stable")
    tolerance = min(SAME_POSITION_MM, (frames[0].thickness or 1) / 10)  # a micro-CT's slices are closer than that
    starts = np.flatnonzero(np.diff(heights[order]) > tolerance) + 1
    return [[frames[n] for n in sorted(place)] for place in np.split(order, starts)]


def without_copies(positions: ByPosition) -> ByPosition:
    """Keep only the first of any equal frames at one position."""
    if all(_is_copy(frame, place[0]) for place in positions for frame in place[1:]):
        return [place[:1] for place in positions]
    # Phases may be alike where they are blank, so here a copy must have its original's UID as well.
    alike = [grouped(place, lambda frame: (frame.instance_uid, frame.number, frame.index)) for place in positions]
    return [[f for same in place for f in same if f is same[0] or not _is_copy(f, same[0])] for place in alike]


def _is_copy(frame: Frame, original: Frame) -> bool:
    try:
        return frame.phase_tags == original.phase_tags and _pixel_hash(frame) == _pixel_hash(original)
    except LowmemError:
        return False


@functools.lru_cache(maxsize=2**12)
def _pixel_hash(frame: Frame) -> bytes:
    (stored,) = frame.pixels.read([frame.index])
    return hashlib.sha256((stored * frame.slope + frame.intercept).tobytes()).digest()


def split_phases(positions: ByPosition) -> Phases | None:
    """Split the frames into volumes that have at most one frame at a position. Return None if that is impossible."""
    frames, count = [frame for place in positions for frame in place], max(map(len, positions))
    if frames[0].position is None:
        return {"": frames} if count == 1 else None
    if count == 1:
        return next(filter(_are_interleaved_phases, _candidate_splits(frames)), {"": frames})
    if len(positions) == 1:  # a cine loop of one slice
        return {f"volume{n}": [frame] for n, frame in enumerate(frames, start=1)}
    splits = [volumes for volumes in _candidate_splits(frames) if _is_one_per_position(volumes, positions)]
    exact = next((volumes for volumes in splits if len(volumes) == count), None)
    return exact or _split_by_rank(positions) or min(splits, key=len, default=None)


def _candidate_splits(frames: list[Frame]) -> Iterator[Phases]:
    """Yield the splits by each tag, by all tags, by file and by pass, except those that leave a frame alone."""
    keys: list[Callable[[Frame], str]] = [functools.partial(_phase_tag, n) for n in range(len(PHASE_TAGS))]
    varying = [key for key in keys[:-1] if len(set(map(key, frames))) > 1]  # without the time, which may never repeat
    keys += [lambda frame: " ".join(key(frame) for key in varying), lambda frame: frame.path.name]
    by_keys = ({key(group[0]): group for group in grouped(frames, key)} for key in keys)
    for parts in itertools.chain(by_keys, _split_by_pass(frames)):
        if len(parts) > 1 and min(map(len, parts.values())) > 1:
            yield parts


def _phase_tag(number: int, frame: Frame) -> str:
    return f"{PHASE_TAGS[number]} {frame.phase_tags[number]}"


def _sort_key(frame: Frame) -> tuple[int, int]:
    return frame.number or 0, frame.index


def _split_by_pass(frames: list[Frame]) -> Iterator[Phases]:
    """Yield a split that starts a new volume where the position jumps back, unless instance numbers repeat."""
    ordered = sorted(frames, key=_sort_key)
    if len(set(map(_sort_key, frames))) == len(frames) > 1:
        steps = np.diff(slice_heights(ordered))
        numbers = np.cumsum([1, *(steps * np.median(steps) <= 0)]).tolist()
        pass_of = dict(zip(map(id, ordered), numbers, strict=True))
        yield {f"volume{pass_of[id(group[0])]}": group for group in grouped(frames, lambda frame: pass_of[id(frame)])}


def _is_one_per_position(volumes: Phases, positions: ByPosition) -> bool:
    volume_of = {id(frame): name for name, group in volumes.items() for frame in group}
    return all(len({volume_of[id(frame)] for frame in place}) == len(place) for place in positions)


def _are_interleaved_phases(volumes: Phases) -> bool:
    """Return True if these are phases whose slices lie between each other's, and each is a whole volume alone.

    An MR that is acquired in interleaved packages is not: each package has gaps of a slice's thickness or more.
    """
    normal = next(iter(volumes.values()))[0].normal
    heights = [slice_heights(group, normal) for group in volumes.values()]
    longest, together = max(heights, key=np.ptp), np.diff(np.sort(np.concatenate(heights)))
    for along, frames in zip(heights, volumes.values(), strict=True):
        gaps, thickness = np.diff(along), frames[0].thickness
        is_even = len(along) > 2 and np.ptp(gaps) < gaps.min() / 4
        overlaps = min(along[-1], longest[-1]) - max(along[0], longest[0]) > np.ptp(along) / 2
        is_whole = gaps.mean() < 1.5 * thickness if thickness else np.ptp(together) > together.min() / 4
        if not (is_even and overlaps and is_whole):
            return False
    return True


def _split_by_rank(positions: ByPosition) -> Phases | None:
    """Put the nth frame of each position into volume n. Return None unless each volume's numbers run one way."""
    if any(len(set(map(_sort_key, place))) != len(place) or len(place) != len(positions[0]) for place in positions):
        return None
    volumes = [list(group) for group in zip(*(sorted(place, key=_sort_key) for place in positions), strict=True)]
    for orders in ([*map(_sort_key, group)] for group in volumes):
        if sorted(set(orders)) not in (orders, orders[::-1]):
            return None
    return {f"volume{n}": group for n, group in enumerate(volumes, start=1)}


def join_acquisitions(volumes: Phases) -> list[Frame] | None:
    """Join acquisitions into one volume if each begins where another ends, or else return None."""
    normal = next(iter(volumes.values()))[0].normal
    parts = sorted(volumes.values(), key=lambda group: slice_heights(group[:1], normal)[0])
    steps = [np.diff(slice_heights([lower[-1], upper[0]], normal))[0] for lower, upper in itertools.pairwise(parts)]
    if not all(name.startswith("AcquisitionNumber") for name in volumes) or min(steps) < -SAME_POSITION_MM:
        return None
    later = (group[int(step <= SAME_POSITION_MM) :] for step, group in zip(steps, parts[1:], strict=True))
    return [*parts[0], *itertools.chain(*later)]
