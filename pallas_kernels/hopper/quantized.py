"""Writes the FP8 codes and scales of `Quantized` activations from inside a kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.numbers import ACTIVATION_GROUP
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.launch import like
from pallas_kernels.hopper.matmul import MOST_TOKENS
from pallas_kernels.hopper.rowwise import Place
from pallas_kernels.hopper.thread import Ref, Vector


def codes_and_scales(tokens: int, width: int) -> list[jax.ShapeDtypeStruct]:
    """Describes the outputs: codes [T, width], and scales [width / 128, T rounded up]."""
    scales = width // ACTIVATION_GROUP, tokens + -tokens % MOST_TOKENS
    return [like((tokens, width), jnp.float8_e4m3fn), like(scales, jnp.float32)]


def store_quantized(refs: Sequence[Ref], loc: Place, run: Vector) -> None:
    """Quantises and stores a run. Neighbouring lanes hold the rest of its group."""
    store_fp8(refs, codes.quantize_fp8(run, ACTIVATION_GROUP), loc)


def store_fp8(refs: Sequence[Ref], run: tuple[Vector, Array], loc: Place) -> None:
    """Stores the codes and the scale that `quantize_fp8` has made of a run."""
    (row, column, real), (group, within) = loc, thread.divide(loc.column, ACTIVATION_GROUP)
    (out, scales), (values, exponent) = refs, run
    thread.store(out, row, column, value=values, when=real)
    thread.store(scales, group, row, value=codes.power_of_two(exponent), when=real & (within == 0))
