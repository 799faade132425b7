"""Train's patches from the disk cache, as MONAI transforms and a dataset."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import Randomizable, Transform
from monai.utils import ImageMetaKey, MetaKeys

from lowmem.cache.keys import file_signature
from lowmem.cache.store import Cache
from lowmem.data.cached_cases import CachedCase, cache_case
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler, patch_around, read_patch
from lowmem.monai_api.arguments import parsed
from lowmem.preprocessing.model_input import ModelInput
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box

logger = logging.getLogger(__name__)

Labels = Sequence[str] | Mapping[str, int]


class LoadCachedPatch(Randomizable, Transform):
    """From a scan's path to a random (C, R, A, S) patch of it, resampled and normalised, on the CPU.

    The first call for a file puts it in the disk cache. Later ones decode only what the patch covers.
    The arguments are the settings of the same names.
    """

    def __init__(
        self,
        roi_size: int | Sequence[int] = 96,
        spacing: float | Sequence[float] = 1.5,
        intensity: str | Sequence[float] = "radiology",
        cache_dir: str | Path | None = None,
    ) -> None:
        self.settings = parsed(roi_size=roi_size, spacing=spacing, intensity=intensity, cache_dir=cache_dir)
        self._seed = 0
        self._told: set[str] = set()

    def randomize(self, data: Any = None) -> None:
        self._seed = self.R.randint(2**31)

    def __call__(self, data: str | Path) -> MetaTensor:
        image, random = self._image(Path(data)), self._generator()
        box = patch_around(random.uniform(0, image.grid.shape), image.grid.shape, self.settings.roi_size, random)
        return _located(image.read(box), image, box, Path(data))

    def _image(self, path: Path) -> ModelInput:
        scan = Cache(self.settings.cache_dir).scan(path)
        for note in set(scan.notes) - self._told:
            logger.warning("%s", note)
            self._told.add(note)
        return ModelInput.of(scan, self.settings)

    def _generator(self) -> np.random.Generator:
        self.randomize()
        return np.random.default_rng(self._seed)


class LoadCachedPatchd(LoadCachedPatch):
    """Replace the paths of a scan and its label by a patch of each. Two in three lie around a labelled voxel.

    Args:
        labels: as the setting: names in class order, or names with the values that they have in files. The patch
            then holds class numbers from 1. Without it, the patch holds the file's own values.
        label_key: None for scans without labels.
    """

    def __init__(
        self,
        roi_size: int | Sequence[int] = 96,
        spacing: float | Sequence[float] = 1.5,
        intensity: str | Sequence[float] = "radiology",
        cache_dir: str | Path | None = None,
        labels: Labels | None = None,
        image_key: Hashable = "image",
        label_key: Hashable | None = "label",
    ) -> None:
        super().__init__(roi_size, spacing, intensity, cache_dir)
        labels = list(labels) if isinstance(labels, tuple) else labels
        self.settings = self.settings.model_copy(update={"labels": parsed(labels=labels).labels})
        self.image_key, self.label_key = image_key, label_key
        self._cases: dict[tuple[Path, Path], tuple[str, CachedCase]] = {}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:  # type: ignore[override]
        if self.label_key is None:
            return {**data, self.image_key: super().__call__(data[self.image_key])}
        case, box = PatchSampler([self._case(data)], self.settings.roi_size).choose(self._generator())
        patches = zip((self.image_key, self.label_key), read_patch(case, box), strict=True)
        return {**data, **{key: _located(patch, case.image, box, Path(data[key])) for key, patch in patches}}

    def prepare(self, data: Mapping[Hashable, Any]) -> None:
        """Cache the files of one item now."""
        if self.label_key is None:
            self._image(Path(data[self.image_key]))
        else:
            self._case(data)

    def _case(self, data: Mapping[Hashable, Any]) -> CachedCase:
        files = Path(data[self.image_key]), Path(data[self.label_key])
        signature = file_signature(*files)
        known, case = self._cases.get(files, ("", None))
        if case is None or known != signature:
            case = cache_case(Case(files[0].name, *files), self.settings)
            self._cases[files] = signature, case
        return case


class CachedPatchDataset(Dataset):
    """Random patches of scans of any size and number, in a few kilobytes of RAM a scan.

    The cache is filled here, so that a bad file is reported before training and no worker has to.

    Args:
        data: a dictionary of paths for each scan.
        loader: a `LoadCachedPatchd`, which says what a patch is.
        transform: what to do with each loaded dictionary, such as augmentation.
        patches_per_scan: in one pass over the dataset.
    """

    def __init__(
        self,
        data: Sequence[Mapping[Hashable, Any]],
        loader: LoadCachedPatchd,
        transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
        patches_per_scan: int = 1,
    ) -> None:
        if patches_per_scan < 1:
            raise ValueError(f"patches_per_scan cannot be {patches_per_scan}: give 1 or more.")
        for item in with_progress(data, len(data), "Preparing scans"):
            loader.prepare(item)
        after = [] if transform is None else [transform] if callable(transform) else transform
        super().__init__(list(data) * patches_per_scan, [loader, *after])


def _located(patch: torch.Tensor, image: ModelInput, box: Box, path: Path) -> MetaTensor:
    patch_to_model = np.eye(4)
    patch_to_model[:3, 3] = [span.start for span in box]
    affine = image.scan.geometry.voxel_to_world @ image.grid.model_to_scan_matrix @ patch_to_model
    meta = {ImageMetaKey.FILENAME_OR_OBJ: str(path), MetaKeys.ORIGINAL_CHANNEL_DIM: 0}
    return MetaTensor(patch, affine=torch.from_numpy(affine), meta=meta)
