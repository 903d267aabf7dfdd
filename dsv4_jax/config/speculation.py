"""`speculative_config`, checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dsv4_jax.config.checks import check_integer

# A tail keeps eight rows beyond those that it pools, so no more can be taken back.
MOST_DRAFTS = {"mtp": 4, "dspark": 8}


class Speculation(NamedTuple):
    method: str
    tokens: int | None  # at most; None leaves it to the head


def read_speculation(config: Any) -> Speculation | None:
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise ValueError(f'speculative_config must be a dict like {{"method": "mtp"}}: {config!r}.')
    if unknown := [key for key in config if key not in ("method", "num_speculative_tokens")]:
        raise ValueError(
            f"speculative_config takes method and num_speculative_tokens, not {unknown[0]!r}. Only "
            "the checkpoint's own draft head is used."
        )
    method, tokens = config.get("method"), config.get("num_speculative_tokens")
    if method not in list(MOST_DRAFTS):
        raise ValueError(f"speculative_config's method must be mtp or dspark, got {method!r}.")
    if tokens is not None:
        check_integer("speculative_config's num_speculative_tokens", tokens, least=1)
    return Speculation(method, None if tokens is None else min(int(tokens), MOST_DRAFTS[method]))
