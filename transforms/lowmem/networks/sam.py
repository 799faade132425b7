"""Build SAM 2 from the modules of the package `sam2`, and run its encoder, its decoder and its memory by themselves.

That package's own predictors hold every frame of a video and all of their results, so they are not used.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from typing import Any, NamedTuple

import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from sam2.modeling.position_encoding import compute_axial_cis
from sam2.modeling.sam.transformer import Attention, RoPEAttention
from torch.nn import functional

from lowmem.devices.transfers import upload
from lowmem.errors import NotFiniteError
from lowmem.networks.sam_names import in_metas_names

ABSENT = -1024.0  # SAM 2 gives this logit to every pixel of a frame that lacks the object.
RECENT_FRAMES = 16  # It attends to the pointers of so many frames before the present one, and to the last six masks.
PROMPTED_FRAMES = 4  # It also attends to so many of the prompted frames, which are the nearest.
_STRIDE = 16
# Each size of Hiera is known by its width and its number of blocks.
_SIZES = {(96, 12): "t", (96, 16): "s", (112, 24): "b+", (144, 48): "l"}
_IMAGE_MODULES = ("image_encoder.", "sam_prompt_encoder.", "sam_mask_decoder.", "no_mem_embed")
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_STABILITY, _STABILITY_LOGIT = 0.98, 0.05

# A choice takes the points, the logits of the decoder's four masks and their qualities, and returns a mask's place.
Choice = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], int]


class Features(NamedTuple):
    """The image encoder gives these maps, which have a pixel for 4, 8 and 16 of the image's along each side."""

    fine: torch.Tensor
    medium: torch.Tensor
    coarse: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor, size: int) -> "Features":
        """Take apart the flattened maps of an image of `size` pixels along each side."""
        shapes = [(1, channels, size // stride, size // stride) for channels, stride in ((32, 4), (64, 8), (256, 16))]
        parts = values.split([math.prod(shape) for shape in shapes])
        return cls(*(part.view(shape) for part, shape in zip(parts, shapes, strict=True)))


@dataclass(frozen=True)
class Frame:
    """A frame is what SAM 2 has found in one image. Its tensors are in RAM."""

    logits: torch.Tensor  # They have a quarter of the image's size along each side.
    quality: float  # This is the overlap with the true mask that the decoder expects, from 0 to 1.
    pointer: torch.Tensor
    memory: torch.Tensor | None = None  # `Sam.remember` adds this.

    @property
    def is_empty(self) -> bool:
        return not bool(self.logits.amax() > 0)


@dataclass(frozen=True)
class MemoryBank:
    """A memory bank holds, by their numbers, the frames that the frame `number` may attend to."""

    number: int
    prompted: Mapping[int, Frame]
    recent: Mapping[int, Frame]
    is_reverse: bool
    frame_count: int


def for_an_image(points: torch.Tensor, masks: torch.Tensor, qualities: torch.Tensor) -> int:
    """Choose as SAM 2 does if it is asked for one mask: the first if its edge is sharp, or else the best other."""
    is_stable = (masks[0] > _STABILITY_LOGIT).sum() >= _STABILITY * (masks[0] > -_STABILITY_LOGIT).sum()
    return 0 if is_stable else 1 + int(qualities[1:].argmax())


def for_a_video(points: torch.Tensor, masks: torch.Tensor, qualities: torch.Tensor) -> int:
    """Choose as SAM 2 does in a video, where the first mask counts only for several points."""
    return for_an_image(points, masks, qualities) if len(points) > 1 else 1 + int(qualities[1:].argmax())


class RotaryAttention(RoPEAttention):
    """This is its base, except that making one does not start CUDA on the first GPU, which may be full or unusable."""

    def __init__(self, rope_theta: float, feat_sizes: Any, rope_k_repeat: bool = False, **arguments: Any) -> None:
        Attention.__init__(self, **arguments)
        self.compute_cis = partial(compute_axial_cis, dim=self.internal_dim // self.num_heads, theta=rope_theta)
        self.freqs_cis = self.compute_cis(end_x=1, end_y=1)  # The first pass computes those for its own size.
        self.rope_k_repeat = rope_k_repeat


class Sam(torch.nn.Module):
    """This network has the size and the version of SAM 2 that `tensors` are for. It raises ValueError for others."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        tensors = in_metas_names(tensors)
        with torch.random.fork_rng(devices=[]):
            self.base = instantiate(_configuration(tensors)).eval().requires_grad_(False)
        own = self.base.state_dict()
        missing = own.keys() - tensors.keys()
        # Some checkpoints are fine-tuned on images alone, and lack the modules that go from one frame to the next.
        self.has_memory = not missing
        faults = [name for name in missing if name.startswith(_IMAGE_MODULES)]
        faults += [name for name, tensor in tensors.items() if name not in own or own[name].shape != tensor.shape]
        if faults:
            raise ValueError(f"{len(faults)} of its tensors differ from those of SAM 2, such as {min(faults)}")
        self.base.load_state_dict(tensors, strict=False)
        # Only the coarse map needs its positions, and the neck would compute and keep those of all four.
        neck = self.base.image_encoder.neck
        self.positions, neck.position_encoding = neck.position_encoding, torch.nn.Identity()

    @property
    def width(self) -> int:
        """Count the channels of the image encoder's first stage."""
        return self.base.image_encoder.trunk.pos_embed.shape[1]

    @property
    def device(self) -> torch.device:
        return self.base.device

    def set_size(self, size: int) -> None:
        """Take images of `size` pixels along each side from now on."""
        encoder, self.base.image_size = self.base.sam_prompt_encoder, size
        encoder.input_image_size, encoder.image_embedding_size = (size,) * 2, (size // _STRIDE,) * 2

    def encode(self, image: torch.Tensor) -> Features:
        """Encode a grey image of uint8. The features are in RAM, in half precision."""
        grey = upload(image, self.device).float() / 255
        colours = torch.stack([(grey - mean) / deviation for mean, deviation in zip(_MEAN, _DEVIATION, strict=True)])
        maps = self.base.forward_image(colours[None])["backbone_fpn"]
        features = Features(*(each.half().contiguous().cpu() for each in maps))
        _require_finite(*features)
        return features

    def decode(
        self,
        features: Features,
        points: torch.Tensor,
        bank: MemoryBank | None = None,
        earlier: Frame | None = None,
        choose: Choice = for_a_video,
    ) -> Frame:
        """Find the object from `points` and from the frames in `bank`, and refine any `earlier` mask of this frame.

        Each point is x, y and its kind: 0 outside, 1 inside, or 2 and 3 for the corners of a box, which come first.
        Unless a point or a box says that the object is there, the decoder may find that it is not.
        """
        base, (fine, medium, coarse) = self.base, (upload(each, self.device).float() for each in features)
        padded = upload(points if len(points) else torch.tensor([[0.0, 0.0, -1.0]]), self.device)[None]
        mask = earlier and upload(earlier.logits.clamp(-32, 32), self.device)[None, None]
        sparse, dense = base.sam_prompt_encoder(points=(padded[..., :2], padded[..., 2].int()), boxes=None, masks=mask)
        embeddings = self._with_memory(coarse, bank) if bank else coarse + base.no_mem_embed.view(1, -1, 1, 1)
        masks, qualities, tokens, presence = base.sam_mask_decoder.predict_masks(
            embeddings, base.sam_prompt_encoder.get_dense_pe(), sparse, dense, False, [fine, medium]
        )
        masks, qualities, pointers = (each[0].float().cpu() for each in (masks, qualities, base.obj_ptr_proj(tokens)))
        _require_finite(masks, qualities, pointers)
        if presence.item() <= 0 and not (points[:, 2] > 0).any():
            return Frame(torch.full_like(masks[0], ABSENT), 0.0, base.no_obj_ptr.float().cpu())
        chosen = choose(points, masks, qualities)
        # Training has taught the first token to stand for the object wherever there are several points.
        return Frame(masks[chosen].clone(), qualities[chosen].item(), pointers[None, chosen if len(points) < 2 else 0])

    def remember(self, features: Features, frame: Frame, is_prompted: bool) -> Frame:
        """Return `frame` with the memory of its mask, to which other frames can attend."""
        coarse, logits = upload(features.coarse, self.device).float(), upload(frame.logits, self.device)
        logits = functional.interpolate(logits[None, None], scale_factor=4, mode="bilinear")
        presence = logits.amax().view(1, 1) - ABSENT / 2
        memory, _ = self.base._encode_new_memory([_tokens(coarse)], [coarse.shape[2:]], logits, presence, is_prompted)
        return replace(frame, memory=memory.bfloat16().cpu())

    def _with_memory(self, coarse: torch.Tensor, bank: MemoryBank) -> torch.Tensor:
        positions = [self.base.memory_encoder.position_encoding(coarse)]

        def outputs(frames: Mapping[int, Frame]) -> dict[int, dict[str, Any]]:
            return {
                number: {
                    "maskmem_features": upload(frame.memory, self.device).float(),
                    "maskmem_pos_enc": positions,
                    "obj_ptr": upload(frame.pointer, self.device),
                }
                for number, frame in frames.items()
                if frame.memory is not None
            }

        nearest = sorted(bank.prompted, key=lambda number: abs(number - bank.number))[:PROMPTED_FRAMES]
        prompted = {number: bank.prompted[number] for number in nearest}
        return self.base._prepare_memory_conditioned_features(
            frame_idx=bank.number,
            is_init_cond_frame=False,
            current_vision_feats=[_tokens(coarse)],
            current_vision_pos_embeds=[_tokens(self.positions(coarse))],
            feat_sizes=[coarse.shape[2:]],
            output_dict={"cond_frame_outputs": outputs(prompted), "non_cond_frame_outputs": outputs(bank.recent)},
            num_frames=bank.frame_count,
            track_in_reverse=bank.is_reverse,
        )


def _require_finite(*tensors: torch.Tensor) -> None:
    if not all(each.isfinite().all() for each in tensors):
        raise NotFiniteError("SAM 2 has given NaN or infinity, so no mask was made. Its weights may be damaged.")


def _tokens(features: torch.Tensor) -> torch.Tensor:
    return features.flatten(2).permute(2, 0, 1)


def _configuration(tensors: Mapping[str, torch.Tensor]) -> Any:
    """Return the package's description of the network, as its predictor of videos sets it up."""
    first = tensors.get("image_encoder.trunk.patch_embed.proj.weight")
    blocks = {name.split(".")[3] for name in tensors if name.startswith("image_encoder.trunk.blocks.")}
    if first is None or not (size := _SIZES.get((len(first), len(blocks)))):
        raise ValueError("its image encoder is none of SAM 2's four, which are tiny, small, base plus and large")
    version = "sam2.1" if "no_obj_embed_spatial" in tensors else "sam2"
    text = (resources.files("sam2") / "configs" / version / f"{version}_hiera_{size}.yaml").read_text()
    model = OmegaConf.create(text).model
    for part in (model.image_encoder.neck, model.memory_encoder):
        part.position_encoding.warmup_cache = False  # It would start CUDA.
    for attention in (model.memory_attention.layer.self_attention, model.memory_attention.layer.cross_attention):
        attention._target_ = f"{__name__}.{RotaryAttention.__name__}"
    model.binarize_mask_from_pts_for_mem_enc = True
    return model
