"""Reads and checks `speculative_config`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dsv4_jax.config.checks import check_integer

# A compressor tail has eight rows beyond those that it pools, so no more drafts can be undone.
MOST_DRAFTS = {"mtp": 4, "dspark": 8}
ADAPTIVE = "enable_adaptive_verification"
_KEYS = "method", "num_speculative_tokens", ADAPTIVE


class Speculation(NamedTuple):
    """Holds the draft method that the user asked for, and the number of drafts."""

    method: str
    tokens: int | None  # the most drafts in a step; None leaves it to the draft head
    adaptive: bool = True  # whether steps verify fewer drafts than that, where fewer are faster


def read_speculation(config: Any) -> Speculation | None:
    """Checks `speculative_config`, and caps its number of drafts at `MOST_DRAFTS`."""
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise ValueError(f'speculative_config must be a dict like {{"method": "mtp"}}: {config!r}.')
    if unknown := [key for key in config if key not in _KEYS]:
        raise ValueError(
            f"speculative_config takes {', '.join(_KEYS)}; not {unknown[0]!r}. Only the "
            "checkpoint's own draft head is used."
        )
    method, tokens = config.get("method"), config.get("num_speculative_tokens")
    if method not in list(MOST_DRAFTS):
        raise ValueError(f"speculative_config's method must be mtp or dspark, got {method!r}.")
    if tokens is not None:
        check_integer("speculative_config's num_speculative_tokens", tokens, least=1)
        tokens = min(int(tokens), MOST_DRAFTS[method])
    if not isinstance(adaptive := config.get(ADAPTIVE, True), bool):
        raise ValueError(f"speculative_config's {ADAPTIVE} must be true or false: {adaptive!r}.")
    return Speculation(method, tokens, adaptive)
