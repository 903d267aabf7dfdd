"""Defines an adapter as users hold it, and packs it into the stacks that a step reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from dsv4_jax.checkpoint.adapters.modules import adaptable, module_shapes, modules_of, not_adaptable
from dsv4_jax.config.checks import check_integer, check_number
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.lora import AdapterRoom
from dsv4_jax.families.tensors.spec import Form, ParamSpec
from dsv4_jax.model.params import Adapters
from pallas_kernels.low_rank.reference import RANK_BLOCK, LowRank


class Factors(NamedTuple):
    """Holds PEFT's `lora_A` and `lora_B` of one module."""

    a: Any  # [rank, in]
    b: Any  # [out, rank]


class Adapter(struct.PyTreeNode):
    """Holds a LoRA adapter, which adds `scale * b @ a` to each module. Its leaves are learnt."""

    factors: dict[str, Factors]  # by module, such as "model.layers.0.self_attn.q_b_proj"
    alphas: tuple[tuple[str, float], ...] = struct.field(pytree_node=False)  # by module
    use_rslora: bool = struct.field(pytree_node=False, default=False)

    @property
    def ranks(self) -> dict[str, int]:
        return {module: len(a) for module, (a, _) in self.factors.items()}

    @property
    def scales(self) -> dict[str, float]:
        alphas, power = dict(self.alphas), 0.5 if self.use_rslora else 1
        return {module: alphas[module] / rank**power for module, rank in self.ranks.items()}


def new_adapter(
    config: ModelConfig,
    r: int,
    lora_alpha: float,
    target_modules: Sequence[str] | None,
    use_rslora: bool,
    seed: int,
) -> Adapter:
    """Returns an adapter that changes nothing yet: `a` is random, as in PEFT, and `b` is zero."""
    check_integer("r", r, least=1)
    check_number("lora_alpha", lora_alpha, 0, math.inf, "()")
    if isinstance(target_modules, str) or (target_modules is not None and not target_modules):
        raise ValueError(f"target_modules must be a list of names, got {target_modules!r}.")
    shapes = module_shapes(config)
    chosen = set() if target_modules else set(shapes)
    for target in target_modules or ():
        if not (matches := {module for module in shapes if f".{module}".endswith(f".{target}")}):
            raise ValueError(not_adaptable(config, target))
        chosen |= matches
    random, factors = np.random.default_rng(seed), {}
    for module in sorted(chosen):
        outputs, inputs = shapes[module]
        a = random.uniform(-1, 1, (r, inputs)) * inputs**-0.5
        factors[module] = Factors(a.astype(np.float32), np.zeros((outputs, r), np.float32))
    alphas = tuple((module, lora_alpha) for module in factors)
    return Adapter(jax.device_put(factors), alphas, use_rslora)


def with_random_effect(adapter: Adapter, seed: int) -> Adapter:
    """Returns the adapter on the host, with a random `b`. It is for probes and tests."""
    random = np.random.default_rng(seed)
    factors = {
        module: Factors(a, random.normal(0, 0.05, b.shape).astype(np.float32))
        for module, (a, b) in jax.device_get(adapter.factors).items()
    }
    return adapter.replace(factors=factors)


def check_adapter(config: ModelConfig, adapter: Adapter, max_rank: int | None = None) -> None:
    """Raises ValueError unless the adapter fits the model. It reads only shapes."""
    if not isinstance(adapter, Adapter):
        raise ValueError(f"An Adapter is needed, not a {type(adapter).__name__}.")
    if not adapter.factors:
        raise ValueError("The adapter changes no module.")
    if missing := adapter.factors.keys() - dict(adapter.alphas).keys():
        raise ValueError(f"The adapter has no alpha for {min(missing)}.")
    shapes = module_shapes(config)
    for module, (a, b) in adapter.factors.items():
        if module not in shapes:
            raise ValueError(not_adaptable(config, module))
        (outputs, inputs), rank = shapes[module], max([1, *a.shape[:1]])
        if (tuple(a.shape), tuple(b.shape)) != ((rank, inputs), (outputs, rank)):
            raise ValueError(
                f"{module} has lora_A {[*a.shape]} and lora_B {[*b.shape]}, but this model needs "
                f"[rank, {inputs}] and [{outputs}, rank]. Was the adapter made for another model?"
            )
        if max_rank and rank > max_rank:
            raise ValueError(f"{module} has rank {rank}, but max_lora_rank is {max_rank}.")


def pack_adapter(config: ModelConfig, adapter: Adapter, rank: int, xp: Any = jnp) -> Adapters:
    """Returns stacks of one slot, with room for `rank`. `xp` is NumPy, or JAX's for a gradient."""
    rank, scales = rank + -rank % RANK_BLOCK, adapter.scales

    def stacks(spec: ParamSpec, part: str) -> tuple[Any, Any]:
        by_layer = []
        for module in modules_of(spec, part):
            outputs, inputs = spec.parts[part]
            absent = Factors(xp.zeros((0, inputs)), xp.zeros((outputs, 0)))
            a, b = (xp.asarray(x, xp.float32) for x in adapter.factors.get(module, absent))
            both = a, b.T * np.float32(scales.get(module, 1))
            by_layer.append([xp.pad(x, ((0, rank - len(x)), (0, 0))) for x in both])
        a, b = (xp.stack(layers)[:, None] for layers in zip(*by_layer, strict=True))
        if band := spec.band:  # latent attention holds each head's keys and values apart
            by_head = b.reshape(*b.shape[:3], spec.count, -1)
            b = by_head[..., band.start : band.stop].reshape(*b.shape[:3], -1)
        return (b, a) if spec.transposed else (a, b)

    def of_matrix(spec: ParamSpec) -> LowRank:
        a, b = zip(*(stacks(spec, part) for part in spec.parts), strict=True)
        groups = spec.count if spec.form is Form.GROUPS else 1
        return LowRank(a, b, groups, spec.count if spec.interleaved else 1)

    return Adapters(jax.tree.map(of_matrix, adaptable(config)))


def abstract_adapters(config: ModelConfig, room: AdapterRoom) -> Adapters:
    """Returns the shapes of an engine's stacks."""

    def with_slots(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(x), room.slots, *x.shape[2:]), x.dtype)

    one = jax.eval_shape(lambda: pack_adapter(config, Adapter({}, ()), room.rank))
    return jax.tree.map(with_slots, one)
