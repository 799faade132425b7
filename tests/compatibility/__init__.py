"""Hold today's code to the promises of each release, through the public interface alone.

`releases/` has a folder for each released commit, with what that commit's own code wrote. `record.py` adds one.
"""

import json
from pathlib import Path

RELEASES = sorted(path for path in (Path(__file__).parent / "releases").glob("*") if path.is_dir())


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))
