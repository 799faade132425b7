"""What can be said of a label the moment that it is submitted, from its header and its names."""

from collections.abc import Collection
from pathlib import Path

from lowmem import LowmemError
from lowmem.data.submissions import idx_warnings, submitted_names
from lowmem.volumes.alignment import shares_grid
from lowmem.volumes.files import open_volume
from lowmem.volumes.labels import class_named, is_anatomy, listing
from lowmem_app.datastore.edits import FINAL, Studies


def submit_warnings(
    studies: Studies, name: str, labels: Collection[str], taking_any: Collection[str] = ()
) -> list[str]:
    """The label is stored whatever they say, so that no work is lost. Models `taking_any` object need no labels."""
    if not (path := studies.get_label_uri(name, FINAL)):
        return []
    try:
        label = open_volume(Path(path))
        shares_grid(label, open_volume(Path(studies.get_image_uri(name))))
    except LowmemError as error:
        return [f"Train will skip this label. {error}"]
    info = studies.get_label_info(name, FINAL)
    warnings = [] if label.segment_names else idx_warnings(info)
    if scan := studies.catalog.find(name):
        warnings += studies.catalog.series_warnings(scan)
    names = label.segment_names or submitted_names(info)
    if unknown := [each for each in names.values() if is_anatomy(each) and not class_named(each, labels)]:
        fate = f"it is learnt only by {listing(taking_any)}" if taking_any else "Train counts it as background"
        advice = f"Rename it in Slicer to one of {listing(list(dict.fromkeys(labels)))}, and Submit again."
        warnings.append(f"No model has the label {listing(unknown)}, so {fate}. {advice}")
    return warnings
