import jax
import jax.numpy as jnp
from jax import Array, lax

NO_GOAL = 2**31 - 1  # more than any row's weights add up to
DIGIT_BITS = 4


def sum_each(terms: list[Array]) -> list[Array]:
    """Sums each of several [R, V] to [R], in one reduction so that shared inputs are read once."""

    def add(left: list[Array], right: list[Array]) -> list[Array]:
        return [lax.add(a, b) for a, b in zip(left, right, strict=True)]

    return lax.reduce(terms, [jnp.zeros((), term.dtype) for term in terms], add, (1,))


@jax.jit
def cutoff(
    keys: Array,  # [R, V] uint32
    weights: Array | None,  # [R, V] int32; by default, ones
    goal: Array,  # [R] int32, positive
) -> Array:
    """Returns the least key [R] at which the weight of all keys up to it reaches `goal`.

    If no key does, it returns the greatest uint32. The key is found a digit at a time, which needs
    no sort.
    """
    key_weights = 1 if weights is None else weights

    def add_digit(found: Array, shift: Array) -> tuple[Array, None]:
        bounds = [found + (jnp.uint32(digit) << shift) for digit in range(1, 2**DIGIT_BITS)]
        below = sum_each([jnp.where(keys < bound[:, None], key_weights, 0) for bound in bounds])
        digit = sum((weight < goal).astype(jnp.uint32) for weight in below)
        return found + (digit << shift), None

    shifts = jnp.arange(0, 32, DIGIT_BITS, dtype=jnp.uint32)
    return lax.scan(add_digit, jnp.zeros(len(keys), jnp.uint32), shifts, reverse=True)[0]
