"""Runs DeepSeek-V4 inference in JAX, exactly and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from dsv4_jax.config.lora import LoRARequest
from dsv4_jax.engine.errors import EngineError
from dsv4_jax.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    Score,
    Trace,
    WeightVersionSpan,
)
from dsv4_jax.sampling.params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from dsv4_jax.async_llm import AsyncLLM
    from dsv4_jax.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "Score",
    "StructuredOutputsParams",
    "Trace",
    "WeightVersionSpan",
]

# These are imported on first use, because JAX is slow to import.
_NEEDING_JAX = {"LLM": "dsv4_jax.llm", "AsyncLLM": "dsv4_jax.async_llm"}


def __getattr__(name: str) -> Any:
    if name in _NEEDING_JAX:
        return getattr(importlib.import_module(_NEEDING_JAX[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
