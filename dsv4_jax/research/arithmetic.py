"""Says how a source rounds, which decides how far a sound one may be from another."""

import hashlib
from typing import Any, NamedTuple

from dsv4_jax.research.sources.source import is_llm
from dsv4_jax.research.sources.whole_sequence import Functional

FLOAT32, BFLOAT16, FP8 = PRECISIONS = "float32", "bfloat16", "fp8"  # ever coarser


class Arithmetic(NamedTuple):
    """Holds what is known of how a source computes. A field is None if it is not known."""

    precision: str | None = None  # the coarsest format to which it rounds inputs or cached rows
    engine: str | None = None  # equal for two runs of this engine that round in the very same way


def arithmetic_of(opened: Any) -> Arithmetic:
    """Describes an open source. Only this engine and the functional model say how they round."""
    if is_llm(opened):
        return _of_engine(opened)
    if not isinstance(opened, Functional):
        return Arithmetic()
    rounding = opened.rounding
    if rounding and (rounding.linear_inputs or rounding.cache or rounding.indexer):
        return Arithmetic(_published_precision(opened.model.config))
    return Arithmetic(BFLOAT16 if rounding and rounding.activations else FLOAT32)


def check_precision(precision: Any) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}.")


def _of_engine(llm: Any) -> Arithmetic:
    # These import JAX, which a comparison of servers or of saved runs does without.
    from dsv4_jax.runtime.numerics import MODEL_CONFIG
    from dsv4_jax.runtime.runner import installation_of

    exact, installation = llm.settings.dtype == FLOAT32, installation_of(llm.engine.runner)
    del installation[MODEL_CONFIG]  # another config is a difference to be found, and no rounding
    digest = hashlib.sha256(repr(installation).encode()).hexdigest()
    return Arithmetic(FLOAT32 if exact else _published_precision(llm.engine.config), digest)


def _published_precision(config: Any) -> str:
    """Returns the precision of a `ModelConfig` in `dtype="auto"`."""
    from pallas_kernels.formats.rows import Bf16Rows

    rounds_inputs = {config.release.dense, config.release.experts} & {"fp8", "fp4"}
    rows = config.formats.window, config.formats.entries, config.formats.keys
    return FP8 if rounds_inputs or not all(isinstance(x, Bf16Rows) for x in rows) else BFLOAT16
