"""Send the requests of Slicer and OHIF to a test's server, and wait for their effects."""

import json
import time
from pathlib import Path

import requests

from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry
from tests.support import balls
from tests.support.helpers import read_with_itk

GRID = balls.centred()
TRUTH = balls.truth(*GRID)
AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition did not hold within {seconds} s."
        time.sleep(0.1)
    return result


def default_options(server, kind, model):
    """Return every option of one of the `models` or `trainers` with its default, which is what Slicer sends."""
    config = server.client.info()[kind][model]["config"]
    return {name: value[0] if isinstance(value, list) else value for name, value in config.items()}


def run(server, image="one", files=None, query=None, **options):
    """Run the model `m`."""
    query = {"image": image, "output": "json"} | (query or {})
    return requests.post(f"{server.url}/infer/m", params=query, data={"params": json.dumps(options)}, files=files)


def submit(server, name, voxels=TRUTH, names=tuple(balls.BALLS), extension=".nii.gz", affine=GRID[1], tag="final"):
    write_volume(path := server.log.with_name(f"upload{extension}"), Geometry(voxels.shape, affine), "u1", [voxels])
    info = {"params": json.dumps({"label_info": [{"name": each} for each in names]})}
    files = {"label": (path.name, path.read_bytes())}
    return requests.put(f"{server.url}/datastore/label", params={"image": name, "tag": tag}, data=info, files=files)


def mask_in(reply):
    """Return the (I, J, K) voxels and the affine of the NRRD file that is a reply's body."""
    assert reply.ok, reply.text
    Path("reply.nrrd").write_bytes(reply.content)
    return read_with_itk("reply.nrrd")
