"""Samples tokens with no branch, sort or float sum, so a row's token never depends on its batch."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.sampling import sums
from dsv4_jax.sampling.controls import Controls, TokenRules
from dsv4_jax.sampling.masks import MASK_BITS
from dsv4_jax.sampling.noise import exponential_noise
from pallas_kernels.cutoff.reference import NO_GOAL
from pallas_kernels.ops import Ops

FAILED = -1  # in place of a token, when the numbers it would come from are not finite
WHOLE_MASS = 2.0**30  # a probability of 1 in the fixed point of top-p


def sample(
    ops: Ops,
    logits: Array,  # [R, V] float32
    controls: Controls,
    rules: TokenRules,  # [R, V] each
    position: Array,  # [R] int32: of the token to be drawn
) -> Array:
    """Returns a token or FAILED for each row, as int32 [R]. Greedy takes the lowest id in a tie."""
    peak, gap, mass, kept = _distribution(ops, logits, controls, rules, position)
    # Tokens race: the greatest mass over noise wins, with a probability in proportion to its mass.
    speed = mass / exponential_noise(controls.key, position, logits.shape[1])
    speed = jnp.where(controls.greedy[:, None], gap == 0, jnp.where(kept, speed, -1))
    return jnp.where(jnp.isfinite(peak[:, 0]), jnp.argmax(speed, axis=1), FAILED)


def processed_logits(
    ops: Ops, logits: Array, controls: Controls, rules: TokenRules, position: Array
) -> Array:
    """Returns the logits [R, V] that `sample` draws from. Greedy rows are not scaled or cut."""
    _, gap, _, kept = _distribution(ops, logits, controls, rules, position)
    scaled = -gap * controls.inverse_temperature[:, None]
    return jnp.where(kept | controls.greedy[:, None], scaled, -jnp.inf)


def _distribution(
    ops: Ops, logits: Array, controls: Controls, rules: TokenRules, position: Array
) -> tuple[Array, Array, Array, Array]:
    """Returns the best score [R, 1], and each token's gap to it, mass, and whether it is kept."""
    columns = jax.tree.map(lambda x: x[:, None], controls)
    scores = _apply_rules(logits, columns, rules, position[:, None])
    # The barrier keeps XLA from reading the rules again for each use of the scores.
    scores = lax.optimization_barrier(jnp.where(jnp.isfinite(logits), scores, jnp.inf))
    peak = scores.max(1, keepdims=True)
    gap = jnp.abs(peak - scores)
    mass = jnp.exp(-gap * columns.inverse_temperature)
    return peak, gap, mass, _truncate(ops, gap, mass, controls)


def _apply_rules(logits: Array, columns: Controls, rules: TokenRules, position: Array) -> Array:
    """Applies the bias, masks and penalties to `logits`. `columns` and `position` are [R, 1]."""
    bits = rules.mask[:, :, None] >> jnp.arange(MASK_BITS, dtype=jnp.uint32) & 1
    banned = bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 0
    banned |= rules.stops & (position < columns.stops_from)
    scores = jnp.where(banned, -jnp.inf, logits + rules.bias)
    generated = rules.output_counts > 0
    repetition = columns.repetition_penalty
    damped = jnp.where(scores > 0, scores / repetition, scores * repetition)
    scores = jnp.where(rules.in_prompt | generated, damped, scores)
    # Rounded, so that it cannot matter whether the compiler fuses this product with the sum.
    by_frequency = lax.reduce_precision(columns.frequency_penalty * rules.output_counts, 8, 22)
    scores = jnp.where(generated, scores - by_frequency - columns.presence_penalty, scores)
    return jnp.where(columns.has_rules, scores, logits)


def _truncate(ops: Ops, gap: Array, mass: Array, controls: Controls) -> Array:
    """Returns bool [R, V]: the tokens that min-p, top-k, then top-p keep. Ties are never split."""
    keys = lax.bitcast_convert_type(gap, jnp.uint32)  # floats that are not negative sort as bits
    kept = (mass > 0) & (mass >= controls.min_p[:, None])
    kept &= keys <= ops.cutoff(keys, None, controls.top_k)[:, None]

    mass = jnp.where(kept, mass, 0)
    shares = jnp.round(mass * (WHOLE_MASS / sums.total(mass))[:, None]).astype(jnp.int32)
    goal = jnp.maximum(jnp.ceil(controls.top_p * shares.sum(1)), 1).astype(jnp.int32)
    goal = jnp.where(controls.top_p < 1, goal, NO_GOAL)
    return kept & (keys <= ops.cutoff(keys, shares, goal)[:, None])
