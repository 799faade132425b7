"""Read the header of each case's scan, once, before anything is planned or cached."""

import logging
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowmem.data.cases import Case, datasets_of
from lowmem.errors import LowmemError
from lowmem.inference.scan_checks import check_scan
from lowmem.networks.build import takes_channels
from lowmem.settings.schema import RunSettings, TrainSettings
from lowmem.utils.text import list_text
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume, VoxelSource

logger = logging.getLogger(__name__)


class NothingUsableError(LowmemError):
    """Each of the cases has a fault."""


@dataclass(frozen=True)
class _LazySource(VoxelSource):
    """This source opens its scan again if it is asked for voxels. The source of a DICOM series lists every slice."""

    path: Path
    is_compressed: bool = False

    @property
    def files(self) -> tuple[Path, ...]:
        return open_volume(self.path).source.files

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        return open_volume(self.path).source.planes(count, values, dtype)


def read_header(path: Path) -> Volume:
    """Open a scan, and return a header that takes about a kilobyte however many files the scan has."""
    volume = open_volume(path)
    return replace(volume, source=_LazySource(path, volume.source.is_compressed))


def survey_cases(cases: Iterable[Case], settings: RunSettings | None = None) -> list[Case]:
    """Return the cases, each with its `header`, or else with the `fault` that `checked_header` finds."""
    surveyed = []
    for case in cases:
        try:
            surveyed.append(replace(case, header=checked_header(case, settings)))
        except LowmemError as error:
            surveyed.append(replace(case, header=None, fault=str(error)))
    return surveyed


def with_input_channels(settings: TrainSettings, headers: Sequence[Volume]) -> TrainSettings:
    """Give a network that states no `in_channels` as many as most of the scans have."""
    if "in_channels" in settings.network or not takes_channels(settings.network):
        return settings
    counts = Counter(header.channels for header in headers)
    channels = max(sorted(counts), key=counts.__getitem__, default=1)
    if channels == 1:
        return settings
    logger.info("The network takes %d channels, as %d of the %d scans have.", channels, counts[channels], len(headers))
    return settings.model_copy(update={"network": settings.network | {"in_channels": channels}})


def checked_header(case: Case, settings: RunSettings | None) -> Volume:
    """Return the header of a case's scan. Refuse a faulty case, and a scan that a model with `settings` cannot take."""
    if case.fault:
        raise LowmemError(case.fault)
    scan = case.header or read_header(case.scan)
    if settings:
        check_scan(scan, settings)
    return scan


def usable_geometries(cases: Sequence[Case], settings: RunSettings | None) -> list[Geometry]:
    """Return the grids of the usable scans, or raise if there are none. Caching reports the other scans."""
    cases = survey_cases(cases, settings)
    if settings:
        refuse_regions(cases, settings)
    if not (geometries := [case.header.geometry for case in cases if case.header]):
        raise nothing_usable({case.name: case.fault for case in cases})
    return geometries


def refuse_regions(cases: Sequence[Case], settings: RunSettings) -> None:
    """Refuse labels that name overlapping regions of the cases' data sets, unless the model's labels may overlap."""
    for dataset in datasets_of(cases) if settings.activation == "softmax" else ():
        dataset.refuse_regions(settings.labels)


def nothing_usable(faults: Mapping[str, str]) -> LowmemError:
    """Return the error for cases that all have a fault. `faults` maps each case's name to its fault."""
    reasons, others = list(faults.values())[:3] or ["Submit a label first."], list(faults)[3:]
    rest = f" Also unusable: {list_text(others)}." if others else ""
    return NothingUsableError(f"There is no usable labelled scan. {' '.join(reasons)}{rest}")
