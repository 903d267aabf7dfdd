"""Lowers a step in another process, and keeps the result beside JAX's compiled programs.

Mosaic GPU kernels are lowered in Python, which takes many seconds a bucket, and JAX's own cache is
keyed by the lowered program. With this module, buckets are lowered in parallel, and only once.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import logging

from dsv4_jax.model.layer import Choices
from dsv4_jax.model.model import Model
from dsv4_jax.runtime.numerics import source_digest
from dsv4_jax.step.state import State
from dsv4_jax.step.step import StepResult
from pallas_kernels.ops import Ops

for _kind in (StepResult, Choices):
    jax.export.register_namedtuple_serialization(_kind, serialized_name=_kind.__name__)


class Job(NamedTuple):
    """Holds all that a lowered step depends on."""

    model: Model  # from `_with_op_names`
    arrays: Any  # the shapes of the step's arguments
    program: str  # a field of `Programs`
    static: dict[str, int]  # its keyword arguments
    platform: str
    source: str


def _with_op_names(model: Model) -> Model:
    """Replaces each op with its "module:name", since jitted functions cannot be pickled."""
    names: Any = {field: f"{op.__module__}:{op.__name__}" for field, op in vars(model.ops).items()}
    return dataclasses.replace(model, ops=Ops(**names))


def with_ops(model: Model) -> Model:
    """Undoes `_with_op_names`, in the other process."""
    ops = {field: pkgutil.resolve_name(name) for field, name in vars(model.ops).items()}
    return dataclasses.replace(model, ops=Ops(**ops))


def cached_step(
    model: Model, platform: str, program: str = "step"
) -> Callable[..., tuple[State, Any]]:
    """Returns a mesh's `program` for `jax.jit`, which reads its lowering from disk if it can."""
    named, source = _with_op_names(model), source_digest()

    def step(*arrays: Any, **static: int | None) -> Any:
        _, state, _ = arrays  # the weights, the state and the inputs
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
        given = {name: size for name, size in sorted(static.items()) if size is not None}
        lowered = _find_or_lower(Job(named, shapes, program, given, platform, source))
        warnings, _, exported = lowered.partition(b"\n")
        for warning in json.loads(warnings):
            _warn_once(warning)
        leaves, result = jax.export.deserialize(exported).call(*jax.tree.leaves(arrays))
        return jax.tree.unflatten(jax.tree.structure(state), leaves), result

    step.__name__ = program  # for profiles
    return step


@functools.cache
def _warn_once(warning: str) -> None:
    """Repeats what the other process said, such as that an op has left its kernel for XLA."""
    logging.warning("%s", warning)


def _folder() -> Path | None:
    cache = jax.config.values["jax_compilation_cache_dir"]
    local = cache and "://" not in cache and jax.config.values["jax_enable_compilation_cache"]
    return Path(cache, "lowered") if local else None


def _find_or_lower(job: Job) -> bytearray:
    if not (folder := _folder()):
        return _lower(job)
    file = folder / hashlib.sha256(repr(job).encode()).hexdigest()
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum catches a damaged file
        return bytearray(zlib.decompress(file.read_bytes()))
    lowered = _lower(job)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(zlib.compress(lowered))
    return lowered


def _lower(job: Job) -> bytearray:
    path = os.pathsep.join(map(str, sys.path))
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    with tempfile.TemporaryDirectory(prefix="dsv4-") as folder:
        file = Path(folder, "step")
        command = sys.executable, "-P", "-m", __name__, file
        ended = subprocess.run(command, input=pickle.dumps(job), env=on_cpu, capture_output=True)
        if ended.returncode:
            raise RuntimeError(
                f"The process that lowers {job.program} {job.static} ended with status "
                f"{ended.returncode}:\n{ended.stderr.decode(errors='replace')}"
            )
        return bytearray(file.read_bytes())
