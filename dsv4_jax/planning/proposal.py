"""Proposes a mesh for a model, a workload and a number of cards."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.settings import Settings
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.planning.estimate import Plan, open_for_planning

AXES = "data_parallel_size", "decode_context_parallel_size", "tensor_parallel_size"

Planner = Callable[..., Plan]  # `plan`, with all but the settings and `steps` given


def propose(settings: Settings, cards: int, hosts: int, planner: Planner) -> Plan:
    """Returns the plan of the mesh on which the workload fits, and decodes soonest.

    Meshes that offload fewer experts come first, since the estimate leaves out their fetching. If
    none fits, the plan is that of the mesh with the fewest weights on a device.
    """
    config = open_for_planning(settings).config
    plans = [(planner(mesh, steps=()), mesh) for mesh in meshes(settings, config, cards, hosts)]
    if not plans:
        raise ValueError(f"No mesh of {cards} cards has the sizes given, and divides the model.")
    if not (fitting := [pair for pair in plans if not pair[0].problem]):
        _, roomiest = min(plans, key=lambda pair: pair[0].memory_bytes["weights"])
        return planner(roomiest)

    # Tracing a step to count its collectives takes seconds. The floor is a bound that needs none.
    best, least = settings, (math.inf, math.inf)
    for untraced, mesh in sorted(fitting, key=lambda pair: _cost(pair[0])):
        if _cost(untraced) < least and (cost := _cost(planner(mesh, steps=["decode"]))) < least:
            best, least = mesh, cost
    return planner(best)


def meshes(settings: Settings, config: ModelConfig, cards: int, hosts: int) -> Iterator[Settings]:
    """Yields `settings` with each mesh of that many cards that divides the model.

    An axis that `settings` already gives several devices keeps them. Tensor shards, which exchange
    the most, stay within a host.
    """
    if settings.ffn_parallel_size:
        raise ValueError("--cards proposes no FFN split. Leave it out to plan for one.")
    if cards % hosts:
        raise ValueError(f"nnodes={hosts} does not divide the {cards} cards.")
    divisors = [size for size in range(1, cards + 1) if cards % size == 0]
    options = ([given] if (given := getattr(settings, x)) > 1 else divisors for x in AXES)
    for sizes in product(*options):
        if math.prod(sizes) != cards or cards // hosts % sizes[-1]:
            continue
        on_axes = replace(settings, **dict(zip(AXES, sizes, strict=True)))  # type: ignore[arg-type]
        # Without expert parallelism, the experts are already dealt out over the tensor axis.
        may_help = bool(config.mixtures) and on_axes.tensor_parallel_size < cards
        for deals in [True] if settings.enable_expert_parallel else sorted({False, may_help}):
            mesh = replace(on_axes, nnodes=hosts, enable_expert_parallel=deals)
            try:
                Layout.of(mesh).check(config)
            except ValueError:
                continue
            yield mesh


def _cost(plan: Plan) -> tuple[float, float]:
    """Ranks a plan by its offloaded bytes, and then by a decode step as far as that is known."""
    seconds = plan.decode_step_seconds or plan.decode_floor_seconds
    assert seconds
    return plan.offloading.bytes if plan.offloading else 0, seconds
