"""Describe the public interface as JSON, and say where one description breaks the promises of another."""

import argparse
import dataclasses
import inspect
import runpy
from contextlib import suppress
from unittest import mock

import requests

import lowmem
from tests.compatibility import examples

_Parameter = inspect.Parameter
_PREFIXES = {_Parameter.VAR_POSITIONAL: "*", _Parameter.VAR_KEYWORD: "**"}


def arguments_of(function):
    """List the parameters as they stand in a `def`, without annotations."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        default = "" if each.default is each.empty else f"={each.default!r}"
        words.append(_PREFIXES.get(each.kind, "") + each.name + default)
    return words


def takes_the_same_calls(old, new):
    """Tell whether each call that the parameters `old` took means the same to the parameters `new`."""

    def positional(words):
        star = next((n for n, word in enumerate(words) if word.startswith("*")), len(words))
        return [word.partition("=")[0] for word in words[:star]]

    required = {word for word in old if "=" not in word}
    kept = {*new, *(word.partition("=")[0] for word in new), "*"}
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and set(old) <= kept
        and all("=" in word or word.startswith("*") or word in required for word in new)
    )


def members_of(cls):
    """Map the public members that `lowmem` gives a class to their arguments, or to "attribute"."""
    names = {name for base in cls.__mro__ if base.__module__.startswith("lowmem") for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    public = sorted(name for name in names if not name.startswith("_") or name == "__call__")
    return {name: member_of(cls, name) for name in public}


def member_of(owner, name):
    member = getattr(owner, name, None)
    return [word for word in arguments_of(member) if word != "self"] if inspect.isroutine(member) else "attribute"


def bases_of(cls):
    return [base.__name__ for base in cls.__mro__[1:-1] if not base.__module__.startswith(("lowmem", "abc", "typing"))]


def public_name(name):
    found = getattr(lowmem, name)
    if not inspect.isclass(found):
        return {"arguments": arguments_of(found)}
    return {"arguments": arguments_of(found.__init__)[1:], "bases": bases_of(found), "members": members_of(found)}


def returned_objects(folder):
    """Call each public function once, in `folder`, and return the results by the names of their classes."""
    scan, label, affine = examples.phantom()
    examples.save(folder / "studies" / "scan.nii", scan, affine)
    examples.save(folder / "studies" / "labels" / "final" / "scan.nii", label, affine)
    name = examples.write_model(folder, "organs", examples.PLAIN | {"max_epochs": 1, "steps_per_epoch": 1})
    model, cases = lowmem.load_model(name, examples.on_the_cpu(folder), folder), lowmem.find_cases(folder / "studies")
    return {
        "Model": model,
        "Pipeline": lowmem.load_pipeline("deepgrow_pipeline", app_dir=folder),
        "Case": cases[0],
        "Training": lowmem.train(model, cases),
        "Segmentation": lowmem.segment(cases[0].scan, model, folder / "mask.nrrd"),
        "Scores": lowmem.evaluate(model, cases),
    }


def settings_of(model):
    """Return a model's settings as JSON, without the wording of its description."""
    return model.configured.model_dump(mode="json") | {"description": ""}


def builtin_model(name, defaults, folder):
    """Return a pipeline's stages, or the settings in which a model differs from `defaults`."""
    if name.endswith("_pipeline"):
        pipeline = lowmem.load_pipeline(name, app_dir=folder)
        return {"stages": [stage.name for stage in pipeline.stages], "largest_cc": pipeline.file.largest_cc}
    model = lowmem.load_model(name, app_dir=folder)
    own = {key: value for key, value in settings_of(model).items() if value != defaults.get(key, value)}
    return own | {"published_path": model.published_path.name, "pretrained_weights": model.pretrained_path.name}


def commands(*words):
    """Describe the flags and operands of the command `lowmem WORDS`, and of all the commands below it."""
    with (
        mock.patch("sys.argv", ["lowmem", *words]),
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse,
        suppress(SystemExit),
    ):
        runpy.run_module("lowmem", run_name="__main__")
    parser, found = parse.call_args.args[0], {}
    for word in words:
        parser = next(each for each in parser._actions if each.nargs == argparse.PARSER).choices[word]
    own = found[" ".join(["lowmem", *words])] = {}
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for word in action.choices:
                found |= commands(*words, word)
        elif not isinstance(action, argparse._HelpAction):
            operand = f"operand {sum(name.startswith('operand') for name in own) + 1}"
            about = {"values": 1 if action.nargs is None else action.nargs, "required": action.required}
            about["repeats"] = isinstance(action, argparse._AppendAction)
            about["default"] = str(action.default) if action.default and action.nargs != 0 else None
            own |= dict.fromkeys(action.option_strings or [operand], about)
    return found


def routes(server):
    """Map each route to its parameters, with their defaults, and to the fields of its form."""
    api, found = requests.get(f"{server.url}/openapi.json", timeout=60).json(), {}
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            own = {each["name"]: each["schema"].get("default") for each in route.get("parameters", [])}
            for body in route.get("requestBody", {}).get("content", {}).values():
                form = api["components"]["schemas"].get(body["schema"].get("$ref", "").rpartition("/")[2], {})
                own |= {name: field.get("default") for name, field in form.get("properties", {}).items()}
            found[f"{method.upper()} {path}"] = own
    return found


def keys_of(reply):
    """Return the keys of a reply at every depth, without the values."""
    return {key: keys_of(value) for key, value in reply.items()} if isinstance(reply, dict) else {}


def differences(old, new, where=""):
    """List what `old` has and `new` lacks or has otherwise. Mappings may have gained keys."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{where} was {old!r:.200} and is {new!r:.200}"]
    return [
        fault
        for key in old
        for fault in (differences(old[key], new[key], f"{where}/{key}") if key in new else [f"{where}/{key} is gone"])
    ]
