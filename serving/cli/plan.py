"""`dsv4 plan`."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsv4_jax.config.cards import CARDS, Slice
from dsv4_jax.config.checks import check_integer
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import GIB, format_size, parse_size
from serving.cli import flags

if TYPE_CHECKING:  # it imports JAX, which `--help` should not wait for
    from dsv4_jax.planning.estimate import FfnPlan, Plan


def add_plan(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--device", type=str.lower, choices=CARDS, default="h200")
    target.add_argument("--topology", help="a slice of TPUs, such as v6e:4x4 or v7x:2x2x1")
    parser.add_argument(
        "--compile", action="store_true", help="also compile the steps for that slice, with libtpu"
    )
    parser.add_argument(
        "--host-memory",
        metavar="SIZE",
        help="what each host has available, such as 128GiB (default: this machine's)",
    )
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="requests at once")
    parser.add_argument("--context", type=int, default=8192, metavar="N", help="tokens in each")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    flags.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    settings = Settings(**flags.settings_from(args))
    check_integer("--batch", args.batch, least=1)
    check_integer("--context", args.context, least=1)
    if args.compile and args.topology is None:
        raise ValueError("--compile needs --topology: it compiles for a slice of TPUs.")
    target = CARDS[args.device] if args.topology is None else Slice.parse(args.topology)
    from dsv4_jax.planning.estimate import plan
    from dsv4_jax.runtime.jax_setup import leave_accelerators_alone

    leave_accelerators_alone()
    workload, host_memory = (args.batch, args.context), _host_memory(args.host_memory)
    found = plan(settings, target, *workload, host_memory=host_memory, compiles=args.compile)
    if args.json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        if isinstance(target, Slice):
            print(f"{settings.model} on {target}, with {_mesh_flags(found)}")
        else:
            devices = f"{found.devices} + {found.ffn.devices}" if found.ffn else found.devices
            print(f"{settings.model} on {devices} x {args.device.upper()}")
        for name, value in *_rows(found, args.batch, args.context), *_ffn_rows(found, args.batch):
            print(f"{name:<44}{value:>14}".rstrip())
        print(f"It does not fit. {found.problem}" if found.problem else "It fits.")
    if found.problem:
        raise SystemExit(1)


def _host_memory(given: str | None) -> int:
    from dsv4_jax.runtime.fit.room import available_host_bytes

    try:
        return available_host_bytes() if given is None else parse_size(given)
    except ValueError:
        raise ValueError(f"--host-memory is a size such as 128GiB, not {given!r}.") from None


def _rows(found: "Plan", batch: int, context: int) -> Iterator[tuple[str, str]]:
    device = "attention device" if found.ffn else "device"
    yield from _memory_rows(found, device, found.usable_bytes)
    yield from _host_rows(found)
    yield "Cache for each token", f"{found.cache_bytes_per_token:,.0f} B"
    if found.decode_floor_seconds is None:
        return
    yield "Longest context", f"{found.max_model_len:,}"
    yield "Tokens in a step, at most", f"{found.max_num_batched_tokens:,}"
    yield f"Requests of {context:,} tokens that fit at once", f"{found.requests_that_fit:,}"
    yield from _step_rows(found, device, batch)
    if found.compiled:
        yield "Memory in all, by this estimate", _size(sum(found.memory_bytes.values()))
    for step in found.compiled:
        yield f"By the compiler, for a step of {step.rows:,} rows", _size(step.total)
        yield "  weights and state", _size(step.arguments)
        yield "    updated in place", _size(step.in_place)
        yield "  scratch", _size(step.scratch)
        yield "  code", _size(step.code)


def _host_rows(found: "Plan") -> Iterator[tuple[str, str]]:
    if held := {part: size for part, size in found.host_memory_bytes.items() if size}:
        yield "Usable memory of each host", _size(found.usable_host_bytes)
        for part, size in held.items():
            yield f"  {part}", _size(size)
    elif found.host_bytes:
        yield "Engram's tables, in each host's memory", _size(found.host_bytes)
    if offloading := found.offloading:
        yield "Routed experts that are resident", f"{offloading.resident_share:.0%}"
        yield "  --cpu-offload-gb", f"{offloading.bytes * 100 // GIB / 100:.2f}"  # it rounds up


def _mesh_flags(found: "Plan") -> str:
    mesh = found.mesh
    sizes = {"data": mesh.data, "decode-context": mesh.context, "tensor": mesh.tensor}
    given = [f"--{axis}-parallel-size {size}" for axis, size in sizes.items() if size > 1]
    return " ".join(given + ["--enable-expert-parallel"] * mesh.expert_parallel) or "one device"


def _ffn_rows(found: "Plan", batch: int) -> Iterator[tuple[str, str]]:
    if found.ffn:
        yield from _memory_rows(found.ffn, "FFN device", found.usable_bytes)
        if found.ffn.decode_floor_seconds is not None:
            yield from _step_rows(found.ffn, "FFN device", batch)


def _memory_rows(side: "Plan | FfnPlan", device: str, usable: int) -> Iterator[tuple[str, str]]:
    yield f"Usable memory of each {device}", _size(usable)
    for part, size in side.memory_bytes.items():
        yield f"  {part}", _size(size)


def _step_rows(side: "Plan | FfnPlan", device: str, batch: int) -> Iterator[tuple[str, str]]:
    def crossing(size: int | None) -> list[tuple[str, str]]:
        return [] if size is None else [("  and to the other side", _size(size))]

    assert side.decode_floor_seconds is not None
    yield f"A decode step of {batch:,}, on each {device}", ""
    yield "  sends", _size(side.decode_collective_bytes)
    yield from crossing(side.decode_link_bytes)
    yield "  must read", _size(side.decode_floor_bytes)
    yield "  floor", f"{side.decode_floor_seconds * 1e3:.2f} ms"
    yield "The largest prefill step sends", _size(side.prefill_collective_bytes)
    yield from crossing(side.prefill_link_bytes)


def _size(size: int | None) -> str:
    assert size is not None
    return format_size(size)
