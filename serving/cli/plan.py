"""Implements `dsv4 plan`."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from dsv4_jax.config.cards import CARDS, Slice
from dsv4_jax.config.checks import check_integer
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import GIB, format_size, parse_size
from serving.cli import flags

if TYPE_CHECKING:  # it imports JAX, which `--help` should not wait for
    from dsv4_jax.planning.estimate import MeshPlan, Plan


def add_plan(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--device", type=str.lower, choices=CARDS, default="h200")
    target.add_argument("--topology", help="a slice of TPUs, such as v6e:4x4 or v7x:2x2x1")
    add = parser.add_argument
    add("--cards", type=int, metavar="N", help="propose a mesh of this many, for the workload")
    add("--compile", action="store_true", help="also compile the steps for that slice, with libtpu")
    meaning = "what each host has available, such as 128GiB (default: this machine's)"
    add("--host-memory", metavar="SIZE", help=meaning)
    add("--batch", type=int, default=1, metavar="N", help="requests at once")
    add("--context", type=int, metavar="N", help="tokens in each (default: up to 8,192)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    flags.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    keywords = flags.settings_from(args)
    if proposes := args.cards is not None:
        check_integer("--cards", args.cards, least=1)
        check_integer("--nnodes", keywords.pop("nnodes"), least=1)  # it must divide the proposal
        if args.topology is not None:
            raise ValueError("--cards is for GPUs. A slice of TPUs gets a mesh without it.")
    settings = Settings(**keywords)
    check_integer("--batch", args.batch, least=1)
    if args.context is not None:
        check_integer("--context", args.context, least=1)
    if args.compile and args.topology is None:
        raise ValueError("--compile needs --topology: it compiles for a slice of TPUs.")
    target = CARDS[args.device] if args.topology is None else Slice.parse(args.topology)
    from dsv4_jax.planning.estimate import open_for_planning, plan
    from dsv4_jax.planning.proposal import Planner, propose
    from dsv4_jax.runtime.jax_setup import use_cpu_only

    use_cpu_only()
    longest = settings.max_model_len or open_for_planning(settings).config.max_positions
    workload = {"batch": args.batch, "context": args.context or min(8192, longest)}
    options = {"host_memory": _host_memory(args.host_memory), "compiles": args.compile}
    planner: Planner = partial(plan, target=target, **workload, **options)
    estimate = (
        propose(settings, args.cards, args.nnodes, planner) if proposes else planner(settings)
    )
    if args.json:
        print(json.dumps(dataclasses.asdict(estimate), indent=2))
    else:
        if isinstance(target, Slice):
            print(f"{settings.model} on {target}, with {_mesh_flags(estimate)}")
        else:
            ffn = f" + {estimate.ffn.devices}" if estimate.ffn else ""
            print(f"{settings.model} on {estimate.devices}{ffn} x {args.device.upper()}")
        if proposes:
            print(f"Proposed: {_mesh_flags(estimate)}")
        for name, value in _rows(estimate, **workload):
            print(f"{name:<44}{value:>14}".rstrip())
        print(f"It does not fit. {estimate.problem}" if estimate.problem else "It fits.")
    if estimate.problem:
        raise SystemExit(1)


def _host_memory(text: str | None) -> int:
    from dsv4_jax.runtime.fit.room import available_host_bytes

    try:
        return available_host_bytes() if text is None else parse_size(text)
    except ValueError:
        raise ValueError(f"--host-memory is a size such as 128GiB, not {text!r}.") from None


def _rows(plan: "Plan", batch: int, context: int) -> Iterator[tuple[str, str]]:
    device = "attention device" if plan.ffn else "device"
    yield from _memory_rows(plan, device, plan.usable_bytes)
    yield from _host_rows(plan)
    yield "Cache for each token", f"{plan.cache_bytes_per_token:,.0f} B"
    if plan.decode_floor_seconds is not None:
        yield "Longest context", f"{plan.max_model_len:,}"
        yield "Tokens in a step, at most", f"{plan.max_num_batched_tokens:,}"
        yield f"Requests of {context:,} tokens that fit at once", f"{plan.requests_that_fit:,}"
    yield from _step_rows(plan, device, batch)
    if plan.compiled:
        yield "Memory in all, by this estimate", _size(sum(plan.memory_bytes.values()))
    for step in plan.compiled:
        yield f"By the compiler, for a step of {step.rows:,} rows", _size(step.total)
        yield "  weights and state", _size(step.arguments)
        yield "    updated in place", _size(step.in_place)
        yield "  scratch", _size(step.scratch)
        yield "  code", _size(step.code)
    if plan.ffn:
        yield from _memory_rows(plan.ffn, "FFN device", plan.usable_bytes)
        yield from _step_rows(plan.ffn, "FFN device", batch)


def _host_rows(plan: "Plan") -> Iterator[tuple[str, str]]:
    if held := {part: size for part, size in plan.host_memory_bytes.items() if size}:
        yield "Usable memory of each host", _size(plan.usable_host_bytes)
        for part, size in held.items():
            yield f"  {part}", _size(size)
    elif plan.host_bytes:
        yield "Engram's tables, in each host's memory", _size(plan.host_bytes)
    if offloading := plan.offloading:
        yield "Routed experts that are resident", f"{offloading.resident_share:.0%}"
        yield "  --cpu-offload-gb", f"{offloading.bytes * 100 // GIB / 100:.2f}"  # it rounds up


def _mesh_flags(plan: "Plan") -> str:
    mesh = plan.mesh
    sizes = {"data": mesh.data, "decode-context": mesh.context, "tensor": mesh.tensor}
    words = [f"--{axis}-parallel-size {size}" for axis, size in sizes.items() if size > 1]
    return " ".join(words + ["--enable-expert-parallel"] * mesh.expert_parallel) or "one device"


def _memory_rows(side: "MeshPlan", device: str, usable: int) -> Iterator[tuple[str, str]]:
    yield f"Usable memory of each {device}", _size(usable)
    for part, size in side.memory_bytes.items():
        yield f"  {part}", _size(size)


def _step_rows(side: "MeshPlan", device: str, batch: int) -> Iterator[tuple[str, str]]:
    if side.decode_floor_seconds is None:  # it does not fit well enough to be worked out
        return
    yield f"A decode step of {batch:,}, on each {device}", ""
    yield "  sends", _size(side.decode_collective_bytes)
    if side.decode_link_bytes is not None:
        yield "  and to the other side", _size(side.decode_link_bytes)
    yield "  must read", _size(side.decode_floor_bytes)
    yield "  floor", _ms(side.decode_floor_seconds)
    if side.decode_send_seconds and side.decode_step_seconds:
        yield (
            f"  sending, in {side.decode_collectives:,} collectives",
            _ms(side.decode_send_seconds),
        )
        yield "  both, as an estimate of the step", _ms(side.decode_step_seconds)
    yield "The largest prefill step sends", _size(side.prefill_collective_bytes)
    if side.prefill_link_bytes is not None:
        yield "  and to the other side", _size(side.prefill_link_bytes)
    if side.prefill_send_seconds:
        yield f"  in {side.prefill_collectives:,} collectives", _ms(side.prefill_send_seconds)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _size(size: int | None) -> str:
    assert size is not None
    return format_size(size)
