"""Reads tensors that PyTorch holds in another way than releases store them.

transformers 5 fuses a layer's experts into two tensors, and a tied matrix has two names. Both show
in a `state_dict`, and so in weight updates and in the checkpoints that trainers write.
"""

import re

import numpy as np
from ml_dtypes import bfloat16

from dsv4_jax.checkpoint.files import Tensor

_FUSED = re.compile(r"(model\.layers\.\d+\.mlp\.experts)\.(gate_up|down)_proj")
_SINGLE = re.compile(r"(model\.layers\.\d+\.mlp\.experts)\.\d+\.(gate|up|down)_proj\.weight")
COMPARED_ROWS = 64  # training a head changes nearly all its rows, so a sample shows it


def fused_name(name: str) -> str:
    """Returns the name of the fused tensor that holds an expert's matrix. Other names are kept."""
    if not (found := _SINGLE.fullmatch(name)):
        return name
    return f"{found[1]}.{'down' if found[2] == 'down' else 'gate_up'}_proj"


def split_experts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Returns the matrices of fused experts [experts, rows, columns], or else the tensor as it is.

    Quantised experts stay fused, since a block of their scales may straddle gate and up.
    """
    found = _FUSED.fullmatch(name)
    if not (found and len(tensor.shape) == 3 and tensor.dtype in ("BF16", "F16", "F32", "F64")):
        return {name: tensor}
    parts, (experts, rows, columns) = found[2].split("_"), tensor.shape
    if rows % len(parts):
        raise tensor.error(f"has {rows} rows for an expert, which gate and up cannot share equally")
    names = (f"{found[1]}.{i}.{part}_proj.weight" for i in range(experts) for part in parts)
    shape = rows // len(parts), columns
    return {name: tensor.matrix(name, shape, index) for index, name in enumerate(names)}


def check_tied(head: Tensor, embedding: Tensor) -> None:
    """Refuses an output head that is said to be the embedding, but has other values."""
    if head.shape != embedding.shape or _sample(head) != _sample(embedding):
        raise head.error(
            f"differs from {embedding.name}, though config.json ties the two. To use both, load "
            'the model with hf_overrides={"tie_word_embeddings": False}'
        )


def _sample(tensor: Tensor) -> bytes:
    """Reads evenly spaced rows in bfloat16, to which one of two copies may have been rounded."""
    if len(tensor.shape) != 2 or not tensor.nbytes:
        return b""  # its shape is refused later, with those of all other tensors
    rows = np.empty((COMPARED_ROWS, 1, tensor.shape[1]), bfloat16)
    for out, row in zip(rows, np.linspace(0, tensor.shape[0] - 1, len(rows)), strict=True):
        tensor.read_into(out, int(row))
    return rows.tobytes()
