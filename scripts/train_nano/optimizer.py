"""Muon for the matrices inside the layers, and Adam for the rest."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dsv4_jax.families.tensors.spec import Form, ParamSpec
from dsv4_jax.model.params import Params

MUON_RATE, MUON_DECAY = 0.012, 0.05
ADAM_RATE, EMBEDDING_RATE = 0.004, 0.02


def optimizer(description: Params) -> optax.GradientTransformation:
    """Its updates are those of the peak learning rate, to be scaled by the schedule."""

    def rule(spec: Any) -> str:
        if not isinstance(spec, ParamSpec) or spec.form is Form.EXPERT_IDS:
            return "fixed"
        if spec.form is Form.EMBEDDING:
            return "embedding"
        return "adam" if spec.form is Form.FLOATS or spec is description.head else "muon"

    muon = optax.chain(
        optax.trace(0.95, nesterov=True),
        optax.stateless_with_tree_map(lambda momentum, _: _orthogonalize(momentum)),
        optax.add_decayed_weights(MUON_DECAY),
        optax.scale(-MUON_RATE),
    )
    rules = {
        "muon": muon,
        "adam": optax.adam(ADAM_RATE, b2=0.98, eps=1e-10),
        "embedding": optax.adam(EMBEDDING_RATE, b2=0.98, eps=1e-10),
        "fixed": optax.set_to_zero(),
    }
    labels = jax.tree.map(rule, description)
    guards = optax.clip_by_global_norm(1.0), optax.zero_nans()
    return optax.chain(*guards, optax.multi_transform(rules, labels))


def _orthogonalize(matrices: Array) -> Array:
    """Newton-Schulz on [..., out, in]: all singular values come close to sqrt(out / in)."""
    rows, columns = matrices.shape[-2:]
    x = matrices.mT if rows > columns else matrices
    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-20
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return (x.mT if rows > columns else x) * (rows / columns) ** 0.5
