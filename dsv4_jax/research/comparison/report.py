"""Fills in the HTML report. Jinja escapes all text from a prompt, a file or a server."""

import base64
import re
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import Template

from dsv4_jax.research.comparison import summary
from dsv4_jax.research.comparison.plots import plot
from dsv4_jax.research.comparison.result import Result, Token
from dsv4_jax.research.tables import Table

MOST_TOKENS = 50_000  # a browser is slow with more spans than these
MOST_CONTEXT, MOST_LISTED = 200, 10
DECADES = 3  # the colours span this many powers of ten, down from the largest difference


def report(comparison: Result) -> str:
    """Returns the report as one self-contained HTML page."""
    shown, top = _shown(comparison), max(comparison.gap.max, comparison.limit)
    decades = [top / 10**decade for decade in range(DECADES)]
    template = Path(__file__).with_suffix(".html").read_text("utf-8")
    page = Template(template, autoescape=True, trim_blocks=True).render(
        comparison=comparison,
        summary=summary,
        figure=base64.b64encode(plot(comparison)._repr_png_(dpi=150)).decode(),
        largest=_largest(comparison),
        left_out=len(comparison.gap.sizes) - sum(map(len, shown)),
        scale=[*(-size for size in decades), 0, *reversed(decades)],
        colour=partial(_colour, top=top),
        passages=[_passage(comparison, indices) for indices in shown],
    )
    return re.sub("[^ -~\n\t\u200d]", lambda found: _visible(found[0]), page)


def _visible(letter: str) -> str:
    """Spells out a control character, which could hide or reorder other text."""
    return ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cf", "Cs") else letter


def _largest(comparison: Result) -> Table:
    """Returns a table of the tokens that differ most."""
    sizes, table = comparison.gap.sizes, [["Where", "Position", "Token", "A", "B", "B - A", "KL"]]
    for index in np.argsort(-sizes, kind="stable")[: min(MOST_LISTED, np.count_nonzero(sizes))]:
        token = comparison.token(index)
        where = comparison.a.samples[token.prompt].where
        values = f"{token.a:.6g}", f"{token.b:.6g}", f"{token.b - token.a:+.2e}"
        kl = f"{comparison.gap.kls[index]:.2e}"
        table.append([where, str(token.position), repr(token.text), *values, kl])
    return table


def _shown(comparison: Result) -> list[range]:
    """Returns the indices of the tokens to show for each prompt, the worst prompt first.

    A prompt that does not fit in what is left of `MOST_TOKENS` is cut round its worst token.
    """
    sizes, prompts = comparison.gap.sizes, range(len(comparison.a.samples) + 1)
    starts = np.searchsorted(comparison.places[:, 0], prompts).tolist()
    spans = {prompt: range(starts[prompt], starts[prompt + 1]) for prompt in prompts[:-1]}
    worst = {prompt: x.start + int(sizes[x.start : x.stop].argmax()) for prompt, x in spans.items()}
    shown, room = [], MOST_TOKENS
    for prompt in sorted(spans, key=lambda prompt: -sizes[worst[prompt]]):
        if room:
            span = spans[prompt]
            start = max(span.start, min(worst[prompt] - room // 2, span.stop - room))
            shown.append(range(start, min(start + room, span.stop)))
            room -= len(shown[-1])
    return shown


def _passage(comparison: Result, indices: range) -> tuple[str, str, list[Token], float]:
    """Returns the tokens' prompt, the text before them, the tokens and their largest difference."""
    tokens = [comparison.token(index) for index in indices]
    sample, start = comparison.a.samples[tokens[0].prompt], tokens[0].position
    before = "".join(map(sample.piece, range(max(0, start - MOST_CONTEXT), start)))
    worst = max(abs(token.b - token.a) for token in tokens)
    return sample.where, "… " * (start > MOST_CONTEXT) + before, tokens, worst


def _colour(difference: float, top: float) -> str | None:
    """Returns the style of a difference, if it is large enough. `top` gets the strongest colour."""
    strength = 1 + np.log10(abs(difference) / top) / DECADES if difference else 0
    hue = "0 114 178" if difference > 0 else "213 94 0"
    return f"background:rgb({hue}/{0.65 * strength:.2f})" if strength > 0 else None
