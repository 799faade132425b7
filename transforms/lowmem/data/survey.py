"""What the headers of the cases say, before anything is planned or cached."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lowmem.data.cases import Case
from lowmem.errors import LowmemError
from lowmem.inference.scan_checks import check_scan
from lowmem.networks.build import takes_channels
from lowmem.settings.schema import TrainSettings
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.labels import listing
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)


class NothingUsableError(LowmemError):
    """Each of the cases has a fault."""


def with_channels_of(scans: Sequence[Path], settings: TrainSettings) -> TrainSettings:
    """A network that states no `in_channels` gets as many as most of the scans have."""
    if "in_channels" in settings.network or not takes_channels(settings.network):
        return settings
    counts: Counter[int] = Counter()
    for scan in scans:
        with suppress(LowmemError):  # reported with the other faults of the cases
            counts[open_volume(scan).channels] += 1
    channels = max(sorted(counts), key=counts.__getitem__, default=1)
    if channels == 1:
        return settings
    logger.info("The network takes %d channels, as %d of the %d scans have.", channels, counts[channels], len(scans))
    return settings.model_copy(update={"network": settings.network | {"in_channels": channels}})


def checked_header(case: Case, settings: TrainSettings | None) -> Volume:
    """The header of its scan, if neither that nor its folder rules the case out. Without `settings`, for any model."""
    if case.fault:
        raise LowmemError(case.fault)
    scan = open_volume(case.scan)
    if settings:
        check_scan(scan, settings)
    return scan


def usable_geometries(cases: Sequence[Case], settings: TrainSettings | None) -> list[Geometry]:
    """For planning. The other scans are reported when they are cached, unless there are only such."""
    geometries, faults = [], {}
    for case in cases:
        try:
            geometries.append(checked_header(case, settings).geometry)
        except LowmemError as error:
            faults[case.name] = str(error)
    if not geometries:
        raise nothing_usable(faults)
    return geometries


def nothing_usable(faults: Mapping[str, str]) -> LowmemError:
    """`faults` are by the names of the cases."""
    reasons, others = list(faults.values())[:3] or ["Submit a label first."], list(faults)[3:]
    rest = f" Also unusable: {listing(others)}." if others else ""
    return NothingUsableError(f"There is no usable labelled scan. {' '.join(reasons)}{rest}")
