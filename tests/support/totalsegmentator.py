"""Zip seeded weights as TotalSegmentator's releases have them."""

import io
import zipfile

from benchmarks.totalsegmentator_runs import results_in
from lowmem.models.importers.totalsegmentator_tasks import table


def releases(home):
    """Return the zip of each network in `home`, by its path below TotalSegmentator's releases."""
    zips, results = {}, results_in(home)
    for network in {network for task in table().tasks.values() for network in task.networks}:
        if files := list((results / network.folder).rglob("*")):
            with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
                for file in files:
                    zipped.write(file, file.relative_to(results))
            zips[f"{network.release}/{network.folder}.zip"] = content.getvalue()
    return zips
