"""Writes random checkpoints in the released format, about as fast as the disk takes them.

Drawing every value would be far slower than writing it. So a parameter draws one short run of
values, and each block of each of its tensors is a copy of that run from another place in it.
"""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from dsv4_jax.checkpoint.dummy import fp4_exponent, fp8_codes, fp8_exponent
from dsv4_jax.checkpoint.files import CONFIG_FILE
from dsv4_jax.checkpoint.writer import safetensors_header, shard_name, write_index, write_json
from dsv4_jax.families import registry
from dsv4_jax.families.tensors.dtypes import DTYPES, TensorType
from dsv4_jax.families.tensors.naming import layer_of
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage, specs_of

Experts = Collection[tuple[int, int]]  # (layer, expert)

_BLOCK = 1 << 22  # values in one write
# Blocks start at this many offsets in a run. An odd stride visits them all before any comes again.
_OFFSETS, _STRIDE = 1 << 18, 100_003


class _Fill(NamedTuple):
    """Says where a tensor's values come from."""

    run: np.ndarray
    first_block: int  # among all that are copied from this run


def write_random_checkpoint(
    folder: str | os.PathLike[str],
    preset: str,
    overrides: Mapping[str, Any],
    *,
    experts: Experts | None = None,
) -> None:
    """Writes a preset, with `overrides` in its config, as a safetensors file for each layer.

    The values have the sizes of dummy weights, and are the same in every call. With `experts`, a
    set of (layer, expert), all other routed experts are holes in the files, and read as zeros.
    Engram's tables always are. There is no draft head and no tokenizer.
    """
    folder, released = Path(folder), registry.PRESETS[preset]
    config = registry.parse_config(released, preset, overrides)
    folder.mkdir(parents=True, exist_ok=True)
    fills: dict[str, _Fill] = {}
    for number, spec in enumerate(specs_of(registry.describe_params(config))):
        fills |= _fills(spec, experts, np.random.default_rng(number))
    tensors = registry.released_tensors(config)
    layers: dict[int, dict[str, TensorType]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layers[layer_of(name)][name] = tensor
    shards = {shard_name(n, len(layers)): group for n, group in enumerate(layers.values(), 1)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: _write_shard(folder / name, shards[name], fills), shards))
    weight_map = {name: shard for shard, group in shards.items() for name in group}
    write_index(folder, weight_map, sum(tensor.nbytes for tensor in tensors.values()))
    write_json(folder / CONFIG_FILE, registry.overridden(released, overrides))


def _write_shard(file: Path, tensors: Mapping[str, TensorType], fills: Mapping[str, _Fill]) -> None:
    header, starts = safetensors_header(tensors)
    with file.open("wb") as stream:
        stream.write(header)
        stream.truncate(len(header) + sum(tensor.nbytes for tensor in tensors.values()))
        for name in (name for name in starts if name in fills):
            stream.seek(starts[name])
            stream.writelines(_blocks(fills[name], math.prod(tensors[name].shape)))


def _blocks(fill: _Fill, size: int) -> Iterator[memoryview]:
    for block, done in enumerate(range(0, size, _BLOCK), fill.first_block):
        start = block * _STRIDE % _OFFSETS
        yield fill.run[start : start + min(_BLOCK, size - done)].view(np.uint8).data


def _fills(spec: ParamSpec, experts: Experts | None, rng: Generator) -> dict[str, _Fill]:
    """Returns a fill for each of the parameter's tensors and scales that is not to be a hole."""
    runs: dict[TensorType, np.ndarray] = {}
    fills, blocks, by_expert = {}, 0, spec.form is Form.EXPERTS
    for layer, expert in np.ndindex(len(spec.prefixes), spec.count if by_expert else 1):
        for name, shape in zip(spec.names(layer, expert), spec.parts.values(), strict=False):
            values = TensorType(spec.released.value, spec.released.values_shape(shape))
            is_hole = by_expert and experts is not None and (layer_of(name), expert) not in experts
            scales = spec.scales(name, shape, spec.released)
            for tensor_name, tensor in {name: values, **scales}.items():
                size = math.prod(tensor.shape)
                if tensor not in runs:
                    draw = _draw_values if tensor_name == name else _draw_scales
                    run = draw(spec, tensor, min(size, _BLOCK) + _OFFSETS, rng)
                    runs[tensor] = run.astype(DTYPES[tensor.dtype], copy=False)
                if not is_hole:
                    fills[tensor_name] = _Fill(runs[tensor], blocks)
                blocks += -(-size // _BLOCK)
    return fills


def _draw_values(spec: ParamSpec, tensor: TensorType, count: int, rng: Generator) -> np.ndarray:
    if spec.form is Form.EXPERT_IDS:
        # The steps are small enough that no row wraps round to the same expert twice.
        return rng.integers(1, spec.count // spec.shape[-1] + 1, count).cumsum() % spec.count
    if spec.released.quantized:
        bits = rng.integers(2**32, size=-(-count // 4), dtype=np.uint32)
        codes = fp8_codes(bits) if spec.released is Storage.FP8 else bits
        return codes.view(DTYPES[tensor.dtype])
    return spec.mean + _spread(spec) * rng.standard_normal(count, np.float32)


def _draw_scales(spec: ParamSpec, tensor: TensorType, count: int, rng: Generator) -> np.ndarray:
    """Draws from two neighbouring powers of two, so that a scale in the wrong place shows."""
    exponent = (fp8_exponent if spec.released is Storage.FP8 else fp4_exponent)(_spread(spec))
    if spec.released is Storage.NVFP4 and tensor.shape:  # the matrix's own scale has the size
        exponent = 0
    return np.exp2(exponent - rng.integers(2, size=count), dtype=np.float32)


def _spread(spec: ParamSpec) -> float:
    is_matrix = spec.form not in (Form.FLOATS, Form.EMBEDDING)
    return spec.spread * spec.shape[-1] ** -0.5 if is_matrix else spec.spread
