"""Digests the installed code, for the keys of caches that outlive a process."""

import functools
import hashlib
from pathlib import Path

import jax
import jaxlib

import pallas_kernels


@functools.cache  # an upgrade on disk does not change the code that this process runs
def source_digest() -> str:
    """Returns a digest of JAX's version and of every module of the library and the kernels."""
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__}".encode())
    for package in (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()
