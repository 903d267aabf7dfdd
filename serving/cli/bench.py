"""Implements `dsv4 bench`, with a command for each benchmark."""

import argparse
import asyncio
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import track

from dsv4_jax.bench.cuts import CUTS, FLASH_CUTS, SMALL_MIXTURES, WHOLE_FLASH
from dsv4_jax.config.checks import check_integer, check_number
from dsv4_jax.config.saving import check_writable
from dsv4_jax.config.settings import Settings
from serving.cli.flags import flag

if TYPE_CHECKING:  # the benchmarks import JAX, which `--help` should not wait for
    from dsv4_jax.bench.results import Result

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE_SIZES = {"streams": 64, "input_len": 256, "output_len": 512}
COMMON_PARTS = "prefill", "decode"
FLASH_PARTS = *COMMON_PARTS, "host", "startup", "transformers"
LORA_PARTS = "decode", "train"


def add_bench(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(title="benchmarks", metavar="KIND", required=True)

    def add_kind(name: str, summary: str, measure: Callable[..., Iterable["Result"]]) -> Any:
        """Adds a benchmark's command, and returns the function that adds its flags."""
        kind = kinds.add_parser(name, help=summary)
        kind.set_defaults(run=_run, measure=measure)
        kind.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
        return kind.add_argument

    add = add_kind("kernels", "each kernel beside its CUDA peer", _kernels)
    add("--only", default="", metavar="TEXT", help="cases whose name has this")

    add = add_kind("model", "a model or a cut of one with random weights, end to end", _model)
    add("--model", choices=CUTS, default="flash-64")
    parts = [*FLASH_PARTS, "long", "load"]
    add("--only", nargs="+", choices=parts, metavar="PART", help="some of: %(choices)s")
    add("--batch", type=int, nargs="+", help="decode batch sizes")
    add("--profile", action="store_true", help="also the time of each kernel")
    add("--long", action="store_true", help="also decode after a million tokens")
    meaning = f"of the GPU's memory, for --model {WHOLE_FLASH}"
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help=meaning)

    add = add_kind("mesh", "one card's share of V4-Flash on several, and a projection", _mesh)
    add("--cards", type=int, nargs="+", choices=[2, 4, 8, 16], default=[2, 4, 8])
    add("--profile", action="store_true", help="also the time of each kernel")

    add = add_kind("tier", "a hit from the host tier against recomputing", _tier)
    add("--model", choices=FLASH_CUTS, default="flash-64")

    add_kind("drafts", "a step that drafts and verifies against a plain one", _drafts)

    add = add_kind("cpu", "a small pretrained model on the CPU, beside transformers", _cpu)
    add("--model", default=SMALL_MODEL, help="a folder or a hub id (default: %(default)s)")
    add("--batch", type=int, default=8, metavar="N", help="default: %(default)s")
    add("--dtype", choices=["auto", "float32"], default="auto", help="auto is bfloat16")

    add = add_kind("train", "a gradient against a prefill, and an update against a copy", _train)
    add("--profile", action="store_true", help="also the time of the longest kernels")

    add = add_kind("lora", "decoding with adapters, and training one on the whole V4-Flash", _lora)
    meaning = "some of: %(choices)s"
    add("--only", nargs="+", choices=LORA_PARTS, default=LORA_PARTS, metavar="PART", help=meaning)
    add("--profile", action="store_true", help="also the time of each kernel in decode")

    add = add_kind("serve", "streams over gRPC and HTTP against the engine alone", _serve)
    add("--model", choices=[*FLASH_CUTS, "nano"], default="flash-64")
    add("--tokenizer", help="also turn tokens into text; the cuts have none")
    for name, default in SERVE_SIZES.items():
        add(flag(name), type=int, default=default, metavar="N", help="default: %(default)s")


def _run(args: argparse.Namespace) -> None:
    from dsv4_jax.bench.results import save, show

    if args.json:
        check_writable(args.json, overwrite=True)
    results: list[Result] = []
    try:
        for result in args.measure(args):
            results.append(result)
            if args.json:  # at once, since a later case may fail
                save(results, args.json)
    finally:
        if results:
            show(results)


def _kernels(args: argparse.Namespace) -> Iterator["Result"]:
    from dsv4_jax.bench.results import require_hopper

    require_hopper(memory_share=0.4)  # PyTorch needs the rest
    from dsv4_jax.bench import kernels

    cases = [case for case in kernels.cases() if args.only in case.name]
    if not cases:
        raise ValueError(f"--only: no case has {args.only!r} in its name.")
    timed = track(cases, "Timing", console=Console(stderr=True))
    return (result for case in timed for result in kernels.measure(case))


def _model(args: argparse.Namespace) -> Iterator["Result"]:
    if min(args.batch or [1]) < 1:
        raise ValueError(f"--batch: sizes must be positive, not {min(args.batch)}.")
    if args.model == WHOLE_FLASH:
        return _whole_flash(args)
    if args.gpu_memory_utilization is not None:
        raise ValueError(f"--gpu-memory-utilization is for --model {WHOLE_FLASH}.")
    from dsv4_jax.bench import model

    batches = [1, 64] if args.model in (*FLASH_CUTS, *SMALL_MIXTURES) else [1]
    usual = FLASH_PARTS if args.model in FLASH_CUTS else COMMON_PARTS
    parts = _parts(args, usual, *["long"] * (args.model not in SMALL_MIXTURES))  # too few positions
    return model.measure(args.model, parts, args.batch or batches, profile=args.profile)


def _whole_flash(args: argparse.Namespace) -> Iterator["Result"]:
    from dsv4_jax.bench.offloading import whole_model

    requested = args.gpu_memory_utilization
    share = Settings.gpu_memory_utilization if requested is None else requested
    check_number("--gpu-memory-utilization", share, 0, 1, "(]")
    parts = _parts(args, COMMON_PARTS, "startup", "load")
    return whole_model.measure(parts, args.batch or [1, 8], share, profile=args.profile)


def _parts(args: argparse.Namespace, usual: Sequence[str], *on_request: str) -> set[str]:
    parts = {*(args.only or usual), *["long"] * args.long}
    if others := parts - {*usual, *on_request}:
        raise ValueError(f"--only: {args.model} has no part called {min(others)}.")
    return parts


def _mesh(args: argparse.Namespace) -> Iterator["Result"]:
    from dsv4_jax.bench import mesh

    return mesh.measure(args.cards, profile=args.profile)


def _drafts(args: argparse.Namespace) -> Iterator["Result"]:
    from dsv4_jax.bench import drafts

    return drafts.measure("flash-64")


def _cpu(args: argparse.Namespace) -> Iterator["Result"]:
    check_integer("--batch", args.batch, least=1)
    from dsv4_jax.bench import hugging_face

    return hugging_face.measure_on_cpu(args.model, args.batch, args.dtype)


def _train(args: argparse.Namespace) -> Iterator["Result"]:
    from dsv4_jax.bench import training

    return training.measure(profile=args.profile)


def _lora(args: argparse.Namespace) -> Iterator["Result"]:
    from dsv4_jax.bench.training import adapters

    return adapters.measure(args.only, profile=args.profile)


def _tier(args: argparse.Namespace) -> list["Result"]:
    from dsv4_jax.bench import tier

    return tier.measure(args.model)


def _serve(args: argparse.Namespace) -> list["Result"]:
    for name in SERVE_SIZES:
        check_integer(flag(name), getattr(args, name), least=2 if name == "output_len" else 1)
    from dsv4_jax.bench.serve import Comparison
    from serving.options import Options
    from serving.server import Ports, freeze_heap
    from serving.service import Service

    comparison = Comparison(args.model, args.tokenizer, *(vars(args)[name] for name in SERVE_SIZES))
    options = Options(port=0, grpc_port=0, max_num_queued_reqs=args.streams, enable_admin=True)
    service = Service(comparison.llm, options)

    async def measure() -> list["Result"]:
        ports = Ports(options)
        async with ports.serving(service):
            return await asyncio.to_thread(comparison.measure, ports.http.url, ports.grpc.address)

    freeze_heap()  # as `dsv4 serve` does
    try:
        return asyncio.run(measure())
    finally:
        gc.unfreeze()
