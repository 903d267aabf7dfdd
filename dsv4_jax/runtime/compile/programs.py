"""Builds the fixed set of programs, each of which every device of the mesh runs on its shards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from dsv4_jax.cache.pages import PAGED, Lifetime
from dsv4_jax.checkpoint.loading.shards import weight_specs
from dsv4_jax.families.registry import describe_params
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import AnyMesh
from dsv4_jax.parallel.sharding import BANKS, BY_REPLICA, REPLICATED, on_mesh
from dsv4_jax.runtime.compile import lowering
from dsv4_jax.step import page_copies, speculation, step
from dsv4_jax.step.state import State, blank_state
from dsv4_jax.step.step import StepResult

RESULT_SPECS = StepResult._make([REPLICATED, BY_REPLICA, BY_REPLICA, *[REPLICATED] * 3])
# GPUs that can write to each other's memory exchange ragged rows in one kernel. With this, others
# use NCCL, for which the host must wait to read the sizes. Without it, XLA refuses them.
RAGGED_OVER_NCCL = {"xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True}


class Programs(NamedTuple):
    """Holds the jitted programs.

    The host sends and reads only whole arrays, since it may hold few of the mesh's devices.
    """

    blank_state: Any
    step: Any
    propose: Any
    sample_held: Any
    set_rules: Any
    take_tile: Any
    score: Any
    score_processed: Any
    from_replicas: Any
    resume: Any
    read_pages: dict[Lifetime, Any]
    write_pages: dict[Lifetime, Any]


def state_specs(model: Model) -> Any:
    """Returns a `State` of partition specs."""
    pools: Any = {name: spec.sharding for name, spec in model.pools.items()}
    rest: Any = *[BY_REPLICA] * 6, BANKS
    return State(pools, *rest)


def step_specs(model: Model) -> tuple[Any, ...]:
    """Returns the partition specs of the weights, the state and a step's inputs."""
    weights = weight_specs(describe_params(model.config), model.layout)
    return weights.replace(adapters=REPLICATED), state_specs(model), BY_REPLICA


def compiler_options(mesh: AnyMesh) -> dict[str, Any]:
    """Returns the options with which XLA compiles every program for the mesh.

    None may change a bit, since a trainer's `jax.jit` will not have them. On a CPU, a lower
    optimisation level would: it compiles sooner, but rounds differently now and then.
    """
    if _platform(mesh) != "gpu":
        return {}
    # This pass counts arrays that are updated in place twice, and warns of them.
    options = {"xla_disable_hlo_passes": "rematerialization"}
    return options | (RAGGED_OVER_NCCL if mesh.size > 1 else {})


def _platform(mesh: AnyMesh) -> str | None:
    return mesh.devices.flat[0].platform if isinstance(mesh, Mesh) else None


def on_every_device(
    model: Model,
    mesh: AnyMesh,
    function: Callable[..., Any],  # takes the model, a device's shards and any static keywords
    inputs: Any,
    outputs: Any,
    **options: Any,
) -> Any:
    """Jits `function` under `shard_map`, with the partition specs `inputs` and `outputs`."""

    def program(*arrays: Any, **static: Any) -> Any:
        per_device = functools.partial(function, model, **static)
        # A kernel's result would be typed as the same on every device, and loops refuse that.
        specs = {"in_specs": inputs, "out_specs": outputs, "check_vma": False}
        return jax.shard_map(per_device, mesh=mesh, **specs)(*arrays)

    program.__name__ = getattr(function, "func", function).__name__
    # With explicit shardings, a state has one signature whichever program returned it.
    shardings, compiling = on_mesh(outputs, mesh), compiler_options(mesh)
    return jax.jit(program, out_shardings=shardings, compiler_options=compiling, **options)


def step_program(
    model: Model,
    mesh: AnyMesh,
    function: Callable[..., Any],  # takes weights, a state and inputs; returns a state and more
    inputs: Any,
    outputs: Any,
    name: str = "step",  # its field of `Programs`
) -> Any:
    """Jits a step, or part of one, like `on_every_device`. For GPUs, another process lowers it."""
    options: dict[str, Any] = {"static_argnames": ("bucket", "upper_rows"), "donate_argnums": 1}
    if _platform(mesh) != "gpu":
        return on_every_device(model, mesh, function, inputs, outputs, **options)
    # A decode step is many short kernels, so those that are independent should overlap.
    # Collectives must not: devices that start them in different orders would wait for ever.
    overlap = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    return jax.jit(
        lowering.cached_step(model, jax.export.default_export_platform(), name),
        out_shardings=on_mesh(outputs, mesh),
        compiler_options=compiler_options(mesh) | (overlap if mesh.size == 1 else {}),
        **options,
    )


def programs(model: Model, mesh: AnyMesh) -> Programs:
    """Makes new jitted functions, so that whatever is compiled for them is freed when they are."""
    program = functools.partial(on_every_device, model, mesh)
    (weights, state, rows), scores = step_specs(model), (REPLICATED, BY_REPLICA)
    read_pages, write_pages = {}, {}
    for lifetime in PAGED:
        specs = model.pools.items()
        pools = {name: spec.sharding for name, spec in specs if spec.lifetime is lifetime}
        read = functools.partial(page_copies.read_pages, of=lifetime)
        write = page_copies.write_pages
        read_pages[lifetime] = program(read, (pools, REPLICATED, REPLICATED), REPLICATED)
        write_pages[lifetime] = program(write, (pools, *[REPLICATED] * 3), pools, donate_argnums=0)

    def part_of_step(function: Callable[..., Any]) -> Any:
        specs = (weights, state, rows), (state, REPLICATED)
        return step_program(model, mesh, function, *specs, function.__name__)

    cache = state.pools, state.tables
    return Programs(
        blank_state=program(blank_state, (), state, static_argnames="capacity"),
        step=step_program(model, mesh, step.step, (weights, state, rows), (state, RESULT_SPECS)),
        propose=part_of_step(speculation.propose),
        sample_held=part_of_step(step.sample_held),
        set_rules=program(step.set_rules, (rows, *[REPLICATED] * 3), rows, donate_argnums=0),
        take_tile=program(step.take_tile, rows, rows),
        score=program(step.score, (weights, rows, rows), scores),
        score_processed=program(step.score_processed, (weights, state, *[rows] * 4), scores),
        from_replicas=program(step.from_replicas, rows, REPLICATED),
        resume=program(
            page_copies.resume, (*cache, *[REPLICATED] * 4), cache, donate_argnums=(0, 1)
        ),
        read_pages=read_pages,
        write_pages=write_pages,
    )
