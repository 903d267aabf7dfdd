"""How a kernel writes the FP8 form of `Quantized` activations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.formats.numbers import ACTIVATION_GROUP
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.launch import like
from pallas_kernels.hopper.matmul import MOST_TOKENS
from pallas_kernels.hopper.rowwise import Place
from pallas_kernels.hopper.thread import Ref, Vector


def codes_and_scales(tokens: int, width: int) -> list[jax.ShapeDtypeStruct]:
    scales = width // ACTIVATION_GROUP, tokens + -tokens % MOST_TOKENS
    return [like((tokens, width), jnp.float8_e4m3fn), like(scales, jnp.float32)]


def store_quantized(refs: Sequence[Ref], place: Place, run: Vector) -> None:
    """Neighbouring lanes hold the rest of the run's group."""
    (row, column, real), (group, within) = place, thread.divide(place.column, ACTIVATION_GROUP)
    (out, scales), (values, exponent) = refs, codes.quantize_fp8(run, ACTIVATION_GROUP)
    thread.store(out, row, column, value=values, when=real)
    thread.store(scales, group, row, value=codes.power_of_two(exponent), when=real & (within == 0))
