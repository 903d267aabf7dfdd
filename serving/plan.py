"""`dsv4 plan`."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsv4_jax.config.cards import CARDS
from dsv4_jax.config.checks import check_integer
from dsv4_jax.config.settings import Settings
from serving import flags

if TYPE_CHECKING:  # it imports JAX, which `--help` should not wait for
    from dsv4_jax.bench.planning import Plan


def add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, choices=CARDS, default="h200")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="requests at once")
    parser.add_argument("--context", type=int, default=8192, metavar="N", help="tokens in each")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    flags.add_settings(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    settings = Settings(**flags.settings_from(args))
    check_integer("--batch", args.batch, least=1)
    check_integer("--context", args.context, least=1)
    from dsv4_jax.bench.planning import plan
    from dsv4_jax.engine.runtime import leave_accelerators_alone

    leave_accelerators_alone()
    found = plan(settings, CARDS[args.device], args.batch, args.context)
    if args.json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        print(f"{settings.model} on {found.devices} x {args.device.upper()}")
        for name, value in _rows(found, args.batch, args.context):
            print(f"{name:<44}{value:>14}".rstrip())
        print(f"It does not fit. {found.problem}" if found.problem else "It fits.")
    if found.problem:
        raise SystemExit(1)


def _rows(found: "Plan", batch: int, context: int) -> Iterator[tuple[str, str]]:
    yield "Usable memory of each device", _size(found.usable_bytes)
    for part, size in found.memory_bytes.items():
        yield f"  {part}", _size(size)
    if found.host_bytes:
        yield "Engram's tables, in each host's memory", _size(found.host_bytes)
    yield "Cache for each token", f"{found.cache_bytes_per_token:,.0f} B"
    if found.decode_floor_seconds is None:
        return
    yield "Longest context", f"{found.max_model_len:,}"
    yield f"Requests of {context:,} tokens that fit at once", f"{found.requests_that_fit:,}"
    yield f"A decode step of {batch:,}, on each device", ""
    yield "  sends", _size(found.decode_collective_bytes)
    yield "  must read", _size(found.decode_floor_bytes)
    yield "  floor", f"{found.decode_floor_seconds * 1e3:.2f} ms"
    yield "The largest prefill step sends", _size(found.prefill_collective_bytes)


def _size(size: int | None) -> str:
    assert size is not None
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
