"""Where the tiny checkpoints lie, and what they must compute, under the same names for all."""

import functools
from pathlib import Path

import numpy as np

FAMILIES = {"v41": "dspark", "glm": "mtp", "v32": "mtp"}  # beside V4, with their draft heads


def golden_folder(name: str) -> Path:
    """`name` is one of `FAMILIES`, or V4's "mtp" or "dspark"."""
    return Path(__file__).parent / (name if name in FAMILIES else f"deepseek-v4/{name}")


@functools.cache
def golden_arrays(name: str) -> dict[str, np.ndarray]:
    """Of one of `FAMILIES`. V4.1's exact arrays get the names that the others use."""
    arrays = {
        key.removeprefix("exact_").replace("selected", "picks").replace("token_ids", "tokens"): x
        for key, x in np.load(golden_folder(name) / "expected.npz").items()
    }
    if name == "v41":
        arrays |= {f"experts_{layer}": x for layer, x in enumerate(arrays["experts"])}
        arrays["draft_tokens"] = arrays["draft_tokens"][:, 1:]
    return arrays
