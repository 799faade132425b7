"""Turn a bundle's inferer and postprocessing into the settings that make the same mask of the network's outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.importers.bundle_components import Component, acts_on, transforms_of
from lowmem.models.importers.bundle_config import Unread
from lowmem.models.importers.bundle_expressions import read_painting

_PADDINGS = {"constant": "zero", "replicate": "edge"}


def read_inferer(value: Any) -> dict[str, Any]:
    """Return unparsed settings. Those that only spend memory, such as the batch size, are left to the plan."""
    inferer = Component(value or {"_target_": "SimpleInferer"}, "inferer")
    if inferer.name not in ("SlidingWindowInferer", "SlidingWindowInfererAdapt"):
        raise LowmemError(f"its inferer is {inferer.name}, and only a SlidingWindowInferer can be streamed")
    settings = {
        "roi_size": inferer.take("roi_size"),
        "overlap": inferer.number("overlap", 0.25),
        "blending": inferer.choice("mode", "constant", "gaussian"),
        "padding": _PADDINGS[inferer.choice("padding_mode", *_PADDINGS)],
    }
    inferer.choice("sigma_scale", 0.125, [0.125] * 3)
    inferer.choice("cval", 0)
    inferer.choice("with_coord", False)
    inferer.ignore("sw_batch_size", "sw_device", "device", "progress", "cache_roi_weight_map", "cpu_thresh")
    inferer.ignore("buffer_steps", "buffer_dim")
    inferer.finish()
    return settings


@dataclass
class Postprocessing:
    """This says how the outputs become a mask, and has a method that adds each kind of transform."""

    preprocessing: Any
    outputs: int
    is_resampled: bool
    activation: str = ""
    decision: str = ""  # It becomes "argmax" or "threshold".
    restoring: str = "nearest_exact"  # A bundle without Invertd leaves its mask on the network's grid.
    largest_cc: bool = False
    painting: list[tuple[int, int]] = field(default_factory=list)  # Channels and their values, as they are painted.
    done: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, value: Any, preprocessing: Any, outputs: int, is_resampled: bool) -> "Postprocessing":
        """Read the transforms in their order. One that the settings cannot express is refused."""
        state = cls(preprocessing, outputs, is_resampled)
        for step in transforms_of(value, "postprocessing"):
            if step.name not in _STEPS:
                raise LowmemError(f"its postprocessing has {step.name}, which is not supported")
            if acts_on(step, "pred", *_FOR_EACH_KEY):
                if "SaveImaged" in state.done:  # What follows is not in the bundle's file.
                    break
                _STEPS[step.name](state, step)
                step.finish()
                state.done.append(step.name)
        if not state.decision:
            raise LowmemError("its postprocessing makes no mask of 'pred' with AsDiscreted")
        return state

    @property
    def overlaps(self) -> bool:
        """Return whether each output is a label of its own, with none for the background."""
        return self.decision == "threshold"

    def convert(self, step: Component) -> None:
        if self.decision:
            step.ignore("dtype")
        step.require_dtype()
        step.ignore("data_type", "device", "track_meta", "wrap_sequence")

    def activate(self, step: Component) -> None:
        step.require_before(self.done, "Activationsd", "AsDiscreted")
        step.choice("other", None)
        step.choice("dim", 0)
        chosen = [name for name in ("sigmoid", "softmax") if step.take(name, False)]
        self.activation = "".join(chosen) if len(chosen) < 2 else step.refuse("sigmoid", "True and softmax=True")

    def decide(self, step: Component) -> None:
        step.require_before(self.done, "AsDiscreted")
        step.choice("rounding", None)
        step.choice("to_onehot", None)
        step.choice("dim", 0)
        step.ignore("keepdim", "dtype")
        if step.take("argmax", False):
            step.choice("threshold", None)
            if self.outputs == 1 or (self.activation == "sigmoid" and self.restoring == "probabilities"):
                step.refuse("argmax", "True on sigmoids or on a single output")
            self.decision = "argmax"
        elif (threshold := step.take("threshold")) == {"sigmoid": 0.5, "": 0}.get(self.activation, "none"):
            self.decision = "threshold"
        else:
            step.refuse("threshold", f"{threshold} after {self.activation or 'no activation'}")

    def invert(self, step: Component) -> None:
        step.require_before(self.done, "Invertd")
        if step.left.pop("transform", None) != self.preprocessing:
            raise LowmemError("its Invertd undoes something else than its preprocessing")
        step.choice("orig_keys", "image", ["image"])
        step.choice("post_func", None)
        step.ignore("meta_keys", "orig_meta_keys", "meta_key_postfix", "to_tensor", "device")
        # Class numbers that are interpolated linearly are no mask, so those go back by nearest neighbour as well.
        if not step.take("nearest_interp", True) and not self.decision:
            self.restoring = "probabilities" if self.activation and self.is_resampled else "logits"

    def keep_largest(self, step: Component) -> None:
        if self.decision != "argmax":
            step.refuse_after("anything but an argmax")
        if self.is_resampled and self.restoring == "nearest_exact" and "Invertd" in self.done:
            step.refuse_after("an Invertd by nearest neighbour")
        every = list(range(1, self.outputs))
        labels = step.take("applied_labels")
        listed = labels if isinstance(labels, list) else every if labels is None else [labels]
        if len(listed) != len(every) or any(number not in listed for number in every):
            step.refuse("applied_labels", f"{labels}, which is not all labels,")
        step.choice("is_onehot", None, False)
        step.choice("independent", True)
        step.choice("connectivity", None, 3)
        step.choice("num_components", 1)
        self.largest_cc = True

    def paint(self, step: Component) -> None:
        step.require_before(self.done, "Lambdad")
        function = step.left.pop("func", None)
        text = function.text if isinstance(function, Unread) else str(function)
        try:
            self.painting = read_painting(text)
        except ValueError:
            step.refuse("func", text)
        if not self.overlaps or sorted(channel for channel, _ in self.painting) != list(range(self.outputs)):
            step.refuse("func", text)
        step.ignore("track_meta")

    def save(self, step: Component) -> None:
        """Accept the writing of a file, since the mask's name, type and format are the user's to choose."""
        if not self.decision:
            raise LowmemError("it saves 'pred' before AsDiscreted has made a mask of it")
        step.choice("scale", None)
        step.choice("mode", "nearest")
        step.left.clear()


_FOR_EACH_KEY = ("sigmoid", "softmax", "argmax", "to_onehot", "threshold", "orig_keys", "nearest_interp", "dtype")
_STEPS: dict[str, Callable[[Postprocessing, Component], None]] = {
    **dict.fromkeys(("CastToTyped", "EnsureTyped", "Identityd", "ToDeviced", "ToTensord"), Postprocessing.convert),
    "Activationsd": Postprocessing.activate,
    "AsDiscreted": Postprocessing.decide,
    "Invertd": Postprocessing.invert,
    "KeepLargestConnectedComponentd": Postprocessing.keep_largest,
    "Lambdad": Postprocessing.paint,
    "SaveImaged": Postprocessing.save,
}
