"""Send a server the requests that Slicer sends."""

import json

import numpy as np
import requests

from tests.compatibility import examples, interface

AS_SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}
# These are the keys of --conf that are no settings, with their defaults. The last six have no effect.
FLAGS = {
    "skip_trainers": False,
    "scribbles": True,
    "epistemic_enabled": False,
    "epistemic_samples": 5,
    "skip_strategies": False,
    "skip_scoring": False,
    "sam2": False,
    "bundles": "",
    "server_mode": True,
    **dict.fromkeys(
        ["auth_token", "heuristic_planner", "spatial_size", "target_spacing", "zoo_repo", "zoo_source"], ""
    ),
}


def ask(server, method, route, **arguments):
    reply = requests.request(method, server.url + route, timeout=180, **arguments)
    assert reply.ok, f"{method} {route}: {reply.text}\n{server.log.read_text(errors='replace')[-3000:]}"
    return reply


def submit(server, name, label, affine, folder):
    """Submit a label with its segments in the other order than the model's, so that only their names tell."""
    path = examples.save(folder / "upload.nii.gz", np.array([0, 2, 1], np.uint8)[label], affine)
    params = json.dumps({"label_info": [{"name": "spleen", "idx": 1}, {"name": "liver", "idx": 2}]})
    files = {"label": (path.name, path.read_bytes())}
    return ask(server, "PUT", f"/datastore/label?image={name}", data={"params": params}, files=files).json()


def run(server, model, image, folder, files=None, **params):
    """Return the (I, J, K) mask of a Run."""
    data = {"params": json.dumps(AS_SLICER | params)}
    reply = ask(server, "POST", f"/infer/{model}?image={image}&output=image", data=data, files=files)
    (folder / "mask.nrrd").write_bytes(reply.content)
    return examples.voxels_of(folder / "mask.nrrd")


def replies(server):
    """Describe what a server of the stored app folder says to a client: its keys, and its tasks in full."""
    info = ask(server, "GET", "/info/").json()
    tasks = {kind: info.pop(kind) for kind in ("models", "trainers")}
    for task in (*tasks["models"].values(), *tasks["trainers"].values()):
        task["description"] = task["config"]["device"] = "differs"
    tasks["models"].pop("GMM+GraphCut", None)  # which needs a GPU
    others = {
        "info": info,
        "next sample": ask(server, "POST", "/activelearning/first", json={}).json(),
        "run": ask(server, "POST", "/infer/organs?image=unlabelled&output=json").json(),
    }
    return tasks | {"labels": info["labels"], "scoring": list(info["scoring"]), "keys": interface.keys_of(others)}
