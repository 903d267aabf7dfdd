"""Provides the sources: models and servers that score token ids, given as objects or by name."""

from dsv4_jax.research.sources.endpoint import Endpoint
from dsv4_jax.research.sources.hugging_face import Transformers
from dsv4_jax.research.sources.names import as_source, is_saved, reserve_devices
from dsv4_jax.research.sources.source import Source, completer_of, scorer_of
from dsv4_jax.research.sources.whole_sequence import Functional

__all__ = [
    "Endpoint",
    "Functional",
    "Source",
    "Transformers",
    "as_source",
    "completer_of",
    "is_saved",
    "reserve_devices",
    "scorer_of",
]
