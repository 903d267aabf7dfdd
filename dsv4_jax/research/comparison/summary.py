"""Describes a comparison in tables and sentences, which the terminal and the report share."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dsv4_jax.research.arithmetic import FP8
from dsv4_jax.research.comparison.faults import Fault
from dsv4_jax.research.comparison.gaps import Gap
from dsv4_jax.research.comparison.result import Result, Token
from dsv4_jax.research.tables import Table, as_lines, number, share

MOST_NAMED = 8  # the most picks or experts that a finding lists for one side
JUMP = 3  # a layer is reported if it multiplies the hidden states' difference by this much
MEASURES: dict[str, Callable[[Gap], str]] = {
    "Mean |difference|": lambda gap: number(gap.mean),
    "99th percentile": lambda gap: number(np.quantile(gap.sizes, 0.99)),
    "Largest": lambda gap: number(gap.max),
    "Mean signed difference": lambda gap: number(gap.differences.mean()),
    "Mean KL": lambda gap: number(gap.kl),
    "Top-1 agreement": lambda gap: share(gap.top1),
    "Equal to the bit": lambda gap: share((gap.differences == 0).mean()),
}


def as_text(comparison: Result) -> str:
    heading = f"A: {comparison.a.name}\nB: {comparison.b.name}\n{extent(comparison)}"
    body = map(as_lines, tables(comparison))
    return "\n\n".join([heading, *body, "\n".join(findings(comparison))])


def extent(comparison: Result) -> str:
    """Says how many tokens and prompts were compared."""
    prompts, tokens = len(comparison.a.samples), len(comparison.gap.differences)
    counts = f"{tokens:,} token{'s' * (tokens > 1)} in {prompts:,} prompt{'s' * (prompts > 1)}"
    return f"{counts}; differences in nats"


def gaps(comparison: Result) -> dict[str, Gap | None]:
    """Returns the comparison's gaps, by their column headings."""
    replayed = {"B replaying A": comparison.replayed} if comparison.replayed else {}
    noise = {"A's own noise": comparison.noise_a, "B's own noise": comparison.noise_b}
    return {"B against A": comparison.gap, **replayed, **noise}


def tables(comparison: Result) -> Iterator[Table]:
    """Yields a table of the gaps and, if the runs were traced, one of the layers."""
    columns = gaps(comparison)
    table = [["", *columns]]
    for name, measure in MEASURES.items():
        table.append([name, *(measure(gap) if gap else "-" for gap in columns.values())])
    yield table
    if comparison.layers:
        yield _layer_table(comparison)


def _layer_table(comparison: Result) -> Table:
    heading = ["Layer", "Other picks", "Other experts", "Hidden state, RMS", "Largest"]
    rows = [
        [str(x.layer), share(x.picks), share(x.experts), number(x.hidden_rms), number(x.hidden_max)]
        for x in comparison.layers
    ]
    replayed = {str(each.layer): each.hidden_rms for each in comparison.replayed_layers}
    if any(error is not None for error in replayed.values()):
        heading.append("RMS, replaying A")
        rows = [[*row, number(replayed.get(row[0]))] for row in rows]
    return [heading, *rows]


def findings(comparison: Result) -> Iterator[str]:
    """Yields the verdict, and then sentences that say where the sides differ."""
    yield _verdict(comparison)
    sides = {"A": comparison.noise_a, "B": comparison.noise_b}
    unknown = " and ".join(side for side, noise in sides.items() if not noise)
    if unknown and comparison.verdict == "different":
        yield f"With one send, the noise of {unknown} is not known, and was taken to be none."
    if comparison.verdict == "different" and not any(x.hidden_rms for x in comparison.layers):
        yield "Only a trace of the hidden states can tell whether that is rounding or a fault."
    if comparison.verdict == "within rounding":
        yield "A fault that is no larger would be hidden. To find one, run both sides in float32."
    elif first := comparison.first_divergence:
        yield f"First divergence: {_token(comparison, first)}"
        largest = comparison.token(int(comparison.gap.sizes.argmax()))
        if largest != first:
            yield f"Largest: {_token(comparison, largest)}"
    if comparison.layers:
        yield from _inside(comparison)
    if (after := comparison.replayed) and (before := comparison.gap).mean and before.kl:
        yield (
            f"Replaying A's choices leaves {after.mean / before.mean:.0%} of the mean difference, "
            f"and {after.kl / before.kl:.0%} of the KL."
        )


def _verdict(comparison: Result) -> str:
    beyond, limit = (comparison.gap.sizes > comparison.limit).sum(), f"{comparison.limit:.3g}"
    reasons = {
        "identical": "no log-probability differs.",
        "within tolerance": f"no token differs by more than {comparison.tolerance:.3g}.",
        "within noise": "the sides differ about as much as one of them does from itself.",
        "within rounding": f"no layer adds more than rounding to {comparison.precision} does.",
        "different": f"{beyond:,} of the tokens differ by more than {limit}."
        if beyond
        else "no one token stands out, but the mean difference is more than twice the noise.",
    }
    return f"{comparison.verdict.capitalize()}: {reasons[comparison.verdict]}"


def _token(comparison: Result, token: Token) -> str:
    place = f"{comparison.a.samples[token.prompt].where}, position {token.position}"
    return f"{place}, {token.text!r}: A gives {token.a:.6g} and B {token.b:.6g}."


def _inside(comparison: Result) -> Iterator[str]:
    """Yields the findings that come from the layers' traces."""
    if fault := comparison.fault:
        yield _fault(fault, str(comparison.precision))
        sides = comparison.a, comparison.b
        if comparison.precision != FP8 and not all(x.arithmetic.precision for x in sides):
            yield "If a side rounds inputs or cached rows to FP8, give the precision as fp8."
    elif not comparison.precision:
        yield from _first_difference(comparison)
    if (choice := comparison.first_choice) and not comparison.precision:
        sample = comparison.a.samples[choice.prompt]
        yield (
            f"First choice that differs: the {choice.kind} of layer {choice.layer}, at "
            f"{sample.where}, position {choice.position}, {sample.piece(choice.position)!r}. "
            f"Only A has {_few(choice.only_a)}, and only B {_few(choice.only_b)}."
        )


def _fault(fault: Fault, precision: str) -> str:
    size, limit = (f"{x:.2g} nats" if fault.kind == "logits" else f"{x:.1%}" for x in fault[2:])
    found = {
        "picks": f"{size} of its picks differ",
        "experts": f"{size} of its choices of experts differ",
        "output": f"what it adds to a token differs by {size}",
        "temperature": f"it scales the log-probabilities by {size} more or less",
        "logits": f"it moves the log-probabilities by {size}",
    }[fault.kind]
    place = "the head, after the last layer" if fault.layer is None else f"layer {fault.layer}"
    return f"The fault is in {place}: {found}, and rounding to {precision} explains up to {limit}."


def _first_difference(comparison: Result) -> Iterator[str]:
    """Yields where sides that round alike, or not at all, begin to differ."""
    measured = {x.layer: x.hidden_rms for x in comparison.layers if x.hidden_rms is not None}
    first = comparison.first_layer
    if first is None:
        yield "No layer differs" + (" by more than rounding." if any(measured.values()) else ".")
    else:
        yield f"First layer that differs: {first}."
    unequal = [layer for layer, error in measured.items() if error]
    if unequal and unequal[0] not in (first, min(measured)):
        yield f"Hidden states are equal to the bit until layer {unequal[0]}."
    steps = [(measured[now] / measured[last], now) for last, now in itertools.pairwise(unequal)]
    factor, layer = max(steps, default=(0, 0))
    if first is not None and factor >= JUMP:
        yield f"The hidden states' difference jumps {factor:,.0f}-fold in layer {layer}."


def _few(chosen: list[int]) -> str:
    more = len(chosen) - MOST_NAMED
    return f"{chosen[:MOST_NAMED]}" + (f" and {more} more" if more > 0 else "")
