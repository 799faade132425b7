"""Warn of what is wrong with a label as soon as it is submitted, judging by its header and its segments' names."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lowmem import LowmemError
from lowmem.data.cached_cases import flattened_note
from lowmem.data.submissions import idx_warnings, submitted_names
from lowmem.utils.text import list_text
from lowmem.volumes.aliases import Aliases, with_labels_for
from lowmem.volumes.alignment import shares_grid
from lowmem.volumes.files import open_label, open_volume
from lowmem.volumes.labels import class_named, is_anatomy
from lowmem_app.datastore.dicomweb import WARNINGS, ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import FINAL

WILL_BE_SKIPPED = "Train will skip this label. "


def submit_warnings(
    studies: Studies | ArchiveStudies,
    name: str,
    labels: Collection[str],
    class_agnostic: Collection[str],
    overlapping: Collection[str],
    aliases: Aliases | None = None,
) -> list[str]:
    """Only warn, so that no work is lost. The `class_agnostic` models also learn segments that are not in `labels`.

    `overlapping` has the labels of the models that would learn an overlap.
    """
    if not (path := studies.get_label_uri(name, FINAL)):
        return []
    try:
        image = open_volume(studies.require(name).path)
        shares_grid(label := open_label(Path(path), scan=image), image)
    except LowmemError as error:
        return [f"{WILL_BE_SKIPPED}{error}"]
    info = studies.get_label_info(name, FINAL)
    warnings = [] if label.segment_names else idx_warnings(info)
    if isinstance(studies, ArchiveStudies):
        warnings += info.get(WARNINGS, [])
    elif scan := studies.catalog.find(name):
        warnings += studies.catalog.series_warnings(scan)
    names = dict(enumerate((label.segment_names or submitted_names(info)).values()))
    with suppress(LowmemError):  # Two models may give one name to different labels.
        names = with_labels_for(names, labels, aliases)
    is_flattened = label.channels == 1 and not label.segment_names
    if is_flattened and sum(bool(class_named(each, overlapping)) for each in names.values()) > 1:
        warnings.append(flattened_note("The label"))
    if unknown := [each for each in names.values() if is_anatomy(each) and not class_named(each, labels)]:
        fate = (
            f"it is learnt only by {list_text(class_agnostic)}" if class_agnostic else "Train counts it as background"
        )
        advice = f"Rename it in Slicer to one of {list_text(list(dict.fromkeys(labels)))}, and Submit again."
        warnings.append(f"No model has the label {list_text(unknown)}, so {fate}. {advice}")
    return warnings
