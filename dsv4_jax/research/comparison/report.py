"""Writes the HTML report. All text from a prompt, a file or a server passes through `_text`."""

import base64
import html
import unicodedata
from pathlib import Path
from string import Template

import numpy as np

from dsv4_jax.research.comparison import summary
from dsv4_jax.research.comparison.plots import plot
from dsv4_jax.research.comparison.result import Result
from dsv4_jax.research.tables import Table

MOST_TOKENS = 50_000  # a browser is slow with more spans than these
MOST_CONTEXT, MOST_LISTED, MOST_OPEN = 200, 10, 10
DECADES = 3  # the colours span this many powers of ten, down from the largest difference


def report(comparison: Result) -> str:
    """Returns the report as one self-contained HTML page."""
    shown, top = _shown(comparison), max(comparison.gap.max, comparison.limit)
    hidden = len(comparison.gap.sizes) - sum(map(len, shown.values()))
    return Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
        verdict=comparison.verdict,
        a=_text(comparison.a.name),
        b=_text(comparison.b.name),
        extent=summary.extent(comparison),
        findings="".join(f"<li>{_text(line)}</li>" for line in summary.findings(comparison)),
        tables="\n".join(map(_table, summary.tables(comparison))),
        figure=base64.b64encode(plot(comparison)._repr_png_(dpi=150)).decode(),
        largest=_largest(comparison),
        left_out=f"{hidden:,} tokens are left out, far from the worst." if hidden else "",
        scale=_scale(top) if comparison.gap.max else "",
        texts="\n".join(
            _prompt(comparison, indices, top, is_open=rank < MOST_OPEN)
            for rank, indices in enumerate(shown.values())
        ),
    )


def _text(text: str) -> str:
    """Escapes HTML, and spells out control characters, which could hide or reorder other text."""

    def visible(letter: str) -> str:
        hidden = unicodedata.category(letter) in ("Cc", "Cf", "Cs") and letter not in "\n\t\u200d"
        return ascii(letter)[1:-1] if hidden else letter

    return html.escape("".join(map(visible, text)))


def _table(table: Table) -> str:
    rows = (
        "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(table)], table, strict=False)
    )
    return f'<div class="table"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _largest(comparison: Result) -> str:
    """Returns a table of the tokens that differ most."""
    sizes, table = comparison.gap.sizes, [["Where", "Position", "Token", "A", "B", "B - A", "KL"]]
    for index in np.argsort(-sizes, kind="stable")[: min(MOST_LISTED, np.count_nonzero(sizes))]:
        token = comparison.token(index)
        where = comparison.a.samples[token.prompt].where
        values = f"{token.a:.6g}", f"{token.b:.6g}", f"{token.b - token.a:+.2e}"
        kl = f"{comparison.gap.kls[index]:.2e}"
        table.append([where, str(token.position), repr(token.text), *values, kl])
    return _table(table) if sizes.any() else "<p>There are none.</p>"


def _shown(comparison: Result) -> dict[int, range]:
    """Returns the indices of the tokens to show for each prompt, the worst prompt first.

    A prompt that does not fit in what is left of `MOST_TOKENS` is cut round its worst token.
    """
    sizes, prompts = comparison.gap.sizes, range(len(comparison.a.samples) + 1)
    starts = np.searchsorted(comparison.places[:, 0], prompts).tolist()
    spans = {prompt: range(starts[prompt], starts[prompt + 1]) for prompt in prompts[:-1]}
    worst = {prompt: x.start + int(sizes[x.start : x.stop].argmax()) for prompt, x in spans.items()}
    shown, room = {}, MOST_TOKENS
    for prompt in sorted(spans, key=lambda prompt: -sizes[worst[prompt]]):
        if room:
            span = spans[prompt]
            start = max(span.start, min(worst[prompt] - room // 2, span.stop - room))
            shown[prompt] = range(start, min(start + room, span.stop))
            room -= len(shown[prompt])
    return shown


def _prompt(comparison: Result, indices: range, top: float, *, is_open: bool) -> str:
    """Renders a prompt's tokens, coloured by difference. `top` gets the strongest colour."""
    tokens, first = [comparison.token(index) for index in indices], comparison.first_divergence
    sample, start = comparison.a.samples[tokens[0].prompt], tokens[0].position
    context = "".join(map(sample.piece, range(max(0, start - MOST_CONTEXT), start)))
    spans = [f'<span class="context">{"… " * (start > MOST_CONTEXT)}{_text(context)}</span>']
    for token in tokens:
        values = f"position {token.position}, id {token.token_id}: A {token.a:.6g}, B {token.b:.6g}"
        marks = ' id="first"' * (token == first) + _colour(token.b - token.a, top)
        text = _text(token.text).replace("\n", "↵\n")
        spans.append(f'<span title="{values}"{marks}>{text}</span>')
    heading = f"{_text(sample.where)}: at most {max(abs(x.b - x.a) for x in tokens):.2g}"
    is_open |= first in tokens
    body = f'<summary>{heading}</summary><div class="text">{"".join(spans)}</div>'
    return f"<details{' open' * is_open}>{body}</details>"


def _colour(difference: float, top: float) -> str:
    strength = 1 + np.log10(abs(difference) / top) / DECADES if difference else 0
    hue = "0 114 178" if difference > 0 else "213 94 0"
    return f' style="background:rgb({hue}/{0.65 * strength:.2f})"' if strength > 0 else ""


def _scale(top: float) -> str:
    sizes = [top / 10**decade for decade in range(DECADES)]
    steps = [*(-size for size in sizes), 0, *reversed(sizes)]
    return " ".join(f"<span{_colour(step, top)}>{step:.2g}</span>" for step in steps)
