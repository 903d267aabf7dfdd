"""Scores tokens on any model or server, compares two runs, and marks answers."""

from dsv4_jax.research.comparison import Comparison, compare
from dsv4_jax.research.evaluation import evaluate
from dsv4_jax.research.evaluation.results import Evaluation, Paired
from dsv4_jax.research.runs import Run
from dsv4_jax.research.scoring import score
from dsv4_jax.research.sources.endpoint import Endpoint
from dsv4_jax.research.sources.hugging_face import Transformers
from dsv4_jax.research.sources.whole_sequence import Functional

__all__ = [
    "Comparison",
    "Endpoint",
    "Evaluation",
    "Functional",
    "Paired",
    "Run",
    "Transformers",
    "compare",
    "evaluate",
    "score",
]
