"""Where the tiny checkpoints lie, and what they must compute, under the same names for all."""

import atexit
import functools
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from dsv4_jax.checkpoint.files import read_header, read_json
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.registry import overridden
from dsv4_jax.families.tensors.naming import layer_of

FAMILIES = {"v41": "dspark", "glm": "mtp", "v32": "mtp"}  # beside V4, with their draft heads
DENSE = "llama", "qwen3", "qwen3_moe", "deepseek_v2"  # the families with dense attention
# Cuts of the goldens with fewer kinds of layer, each of which a step must compile. They are for
# tests that compare two engines. Each gives its golden, the layers it keeps, and its config.
CUTS = {
    "window": ("mtp", [0, 1, 2, 3], {"compress_ratios": [0] * 5}),
    "sparse": ("mtp", [1, 3], {"compress_ratios": [4, 4, 0], "num_hash_layers": 0}),
    "v41-short": (
        "v41",
        [1, 2, 4, 6],
        {
            "compress_ratios": [2, 2, 1, 1, 0, 0, 0],
            "kv_source_layer_ids": [0, 2],
            "index_source_layer_ids": [0, 2, 3],
            "candidate_source_layer_id": 2,
            "engram_layer_ids": [0],
            "dspark_target_layer_ids": [1, 2, 3],
        },
    ),
}


def golden_folder(name: str) -> Path:
    """`name` is one of `FAMILIES`, `DENSE` or `CUTS`, or V4's "mtp" or "dspark"."""
    if name in CUTS:
        return _write_cut(name)
    return Path(__file__).parent / (name if name in (*FAMILIES, *DENSE) else f"deepseek-v4/{name}")


def tensors_of(folder: Path) -> dict[str, np.ndarray]:
    stored = (tensor for file in folder.glob("*.safetensors") for tensor in read_header(file))
    return {tensor.name: tensor.read() for tensor in stored}


@functools.cache
def _write_cut(name: str) -> Path:
    (golden, layers, changes), tensors = CUTS[name], {}
    for key, tensor in sorted(tensors_of(golden_folder(golden)).items()):
        if (layer := layer_of(key)) < 0:
            tensors[key] = tensor
        elif layer in layers and not (name == "window" and re.search("compressor|indexer", key)):
            tensors[key.replace(str(layer), str(layers.index(layer)), 1)] = tensor
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp())
    folder, weights = Path(scratch, name), shutil.ignore_patterns("*.safetensors*", "*.npz")
    config = read_json(
        shutil.copytree(golden_folder(golden), folder, ignore=weights) / "config.json"
    )
    write_checkpoint(
        folder, overridden(config, changes | {"num_hidden_layers": len(layers)}), tensors
    )
    return folder


@functools.cache
def golden_arrays(name: str) -> dict[str, np.ndarray]:
    """Of `FAMILIES` or `DENSE`. V4.1's exact arrays get the names that the others use."""
    arrays = {
        key.removeprefix("exact_").replace("selected", "picks").replace("token_ids", "tokens"): x
        for key, x in np.load(golden_folder(name) / "expected.npz").items()
    }
    if name == "v41":
        arrays |= {f"experts_{layer}": x for layer, x in enumerate(arrays["experts"])}
        arrays["draft_tokens"] = arrays["draft_tokens"][:, 1:]
    return arrays
