"""Rename the tensors of a SAM 2.1 checkpoint from the format of `transformers` to that of Meta's own code."""

import re
from collections.abc import Mapping

import torch

_POINTS = "sam_prompt_encoder.point_embeddings"
# These are applied in order, each to what the one before has left.
_RENAMINGS = (
    (r"^vision_encoder\.backbone", "image_encoder.trunk"),
    (r"^vision_encoder\.neck\.convs\.(\d)", r"image_encoder.neck.convs.\1.conv"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"^mask_decoder", "sam_mask_decoder"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"^prompt_encoder", "sam_prompt_encoder"),
    (r"shared_embedding\.positional_embedding", "pe_layer.positional_encoding_gaussian_matrix"),
    (r"mask_embed\.conv1", "mask_downscaling.0"),
    (r"mask_embed\.layer_norm1", "mask_downscaling.1"),
    (r"mask_embed\.conv2", "mask_downscaling.3"),
    (r"mask_embed\.layer_norm2", "mask_downscaling.4"),
    (r"mask_embed\.conv3", "mask_downscaling.6"),
    *((rf"mask_downsampler\.layers\.{n}\.conv", f"mask_downsampler.encoder.{3 * n}") for n in range(4)),
    *((rf"mask_downsampler\.layers\.{n}\.layer_norm", f"mask_downsampler.encoder.{3 * n + 1}") for n in range(4)),
    (r"mask_downsampler\.final_conv", "mask_downsampler.encoder.12"),
    (r"memory_encoder\.feature_projection", "memory_encoder.pix_feat_proj"),
    (r"memory_encoder\.projection", "memory_encoder.out_proj"),
    (r"memory_fuser", "fuser"),
    (r"depthwise_conv", "dwconv"),
    (r"pointwise_conv", "pwconv"),
    (r"\.scale$", ".gamma"),
    (r"layer_norm", "norm"),
    (r"\.o_proj", ".out_proj"),
    (r"^object_pointer_proj", "obj_ptr_proj"),
    (r"^temporal_positional_encoding_projection_layer", "obj_ptr_tpos_proj"),
    (r"^memory_temporal_positional_encoding", "maskmem_tpos_enc"),
    (r"^no_memory_embedding", "no_mem_embed"),
    (r"^no_memory_positional_encoding", "no_mem_pos_enc"),
    (r"^no_object_pointer", "no_obj_ptr"),
    (r"^occlusion_spatial_embedding_parameter", "no_obj_embed_spatial"),
    # There, the first and the last layer of a perceptron have names. All but the blocks' have one between them.
    (r"(_head|_mlps\.\d|obj_ptr_proj)\.layers\.0", r"\1.layers.1"),
    (r"\.proj_in", ".layers.0"),
    (r"\.mlp\.proj_out", ".mlp.layers.1"),
    (r"\.proj_out", ".layers.2"),
)


def in_metas_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors under Meta's names. Those of a checkpoint that has these already stay as they are."""
    if not any(name.startswith("vision_encoder.") for name in tensors):
        return dict(tensors)
    renamed = {_renamed(name): tensor for name, tensor in tensors.items()}
    # That format stores the Gaussian matrix once or twice, and the four kinds of point in one table.
    if (matrix := renamed.pop("shared_image_embedding.positional_embedding", None)) is not None:
        renamed.setdefault("sam_prompt_encoder.pe_layer.positional_encoding_gaussian_matrix", matrix)
    for kind, row in enumerate(renamed.pop("sam_prompt_encoder.point_embed.weight", ())):
        renamed[f"{_POINTS}.{kind}.weight"] = row[None]
    return renamed


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name
