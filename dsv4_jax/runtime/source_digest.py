"""Digests the code that is installed, for the keys of all that outlives a process."""

import functools
import hashlib
from pathlib import Path

import jax
import jaxlib

import pallas_kernels


@functools.cache  # an upgrade on disk does not change the code that this process runs
def source_digest() -> str:
    """Covers JAX's version and every module of the library and the kernels, so none is missed."""
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__}".encode())
    for package in (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
