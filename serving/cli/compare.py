"""Implements `dsv4 compare`."""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsv4_jax.config.checks import check_number
from dsv4_jax.config.saving import check_writable
from serving.cli import flags, score

if TYPE_CHECKING:
    from dsv4_jax.research import Comparison

# By name: the measure of a `Gap` that it bounds, and what that is.
THRESHOLDS = {
    "max_diff": ("max", "the largest difference"),
    "max_mean_diff": ("mean", "the mean difference"),
    "max_kl": ("kl", "the mean KL"),
    "min_top1": ("top1", "top-1 agreement"),
}


def add_compare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{score.SOURCES} The flags of the model and engine apply to both sides."
    add = parser.add_argument
    add("a", metavar="A", help="a source, or a file from `dsv4 score`")
    add("b", metavar="B", help="likewise")
    meaning = f"{score.PROMPTS} (default: those of a saved side, or else four built in)"
    add("--prompts", metavar="FILE", help=meaning)
    report = parser.add_mutually_exclusive_group()
    meaning = "the HTML report (default: compare.html, or a free name)"
    report.add_argument("--report", metavar="FILE", help=meaning)
    report.add_argument("--no-report", action="store_true", help="write none")
    score.add_scoring(parser, repeats=3)
    add("--replay", action="store_true", help="score B again, with A's experts and picks")
    meaning = "a smaller difference is no divergence (default: %(default)s)"
    add("--tolerance", type=float, default=1e-3, metavar="NATS", help=meaning)
    meaning = "the coarsest to which a side rounds, where a server or a saved file does not say"
    add("--precision", choices=("float32", "bfloat16", "fp8"), help=meaning)
    rule = "Past one, the exit status is 1. With none, it is 1 if the sides are different."
    gates = parser.add_argument_group("thresholds", rule)
    for name, (_, meaning) in THRESHOLDS.items():
        gates.add_argument(flags.flag(name), type=float, metavar="X", help=f"for {meaning}")
    flags.add_settings(parser, model=False)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from dsv4_jax.research import compare

    bounds = {name: bound for name in THRESHOLDS if (bound := getattr(args, name)) is not None}
    for name, bound in bounds.items():
        check_number(flags.flag(name), bound, 0, 1 if name == "min_top1" else math.inf)
    if not args.no_report:
        check_writable(args.report or _free_name(), args.overwrite)
    options = score.scoring_from(args) | {"replay": args.replay, "tolerance": args.tolerance}
    options["precision"] = args.precision
    a, b = flags.sources_from(args, args.a, args.b)
    comparison = compare(a, b, **options)
    try:  # saved first, since printing fails or blocks if nothing reads standard output
        if not args.no_report:
            comparison.save_report(report := args.report or _free_name(), overwrite=args.overwrite)
    finally:
        print(comparison, flush=True)
    if not args.no_report:
        print(f"Wrote {report}", file=sys.stderr)
    failures = list(_failures(comparison, bounds))
    for failure in failures:
        print(f"FAIL: {failure}")
    if failures or (not bounds and comparison.verdict == "different"):
        raise SystemExit(1)


def _failures(comparison: "Comparison", bounds: dict[str, float]) -> Iterator[str]:
    for name, bound in bounds.items():
        measure, meaning = THRESHOLDS[name]
        if (value := getattr(comparison.gap, measure)) is None:
            yield f"{meaning} is not known, since a side lists no best tokens."
        elif value < bound if name.startswith("min") else value > bound:
            yield f"{meaning} is {value:.6g}, past {flags.flag(name)} {bound:g}."


def _free_name() -> str:
    numbered = (f"compare-{number}.html" for number in itertools.count(2))
    names = itertools.chain(["compare.html"], numbered)
    return next(name for name in names if not os.path.lexists(name))
