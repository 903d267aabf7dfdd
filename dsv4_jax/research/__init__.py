"""Scores tokens on any model or server, compares two runs, and marks answers."""

from dsv4_jax.research.comparison import Comparison, compare
from dsv4_jax.research.evaluation import Evaluation, Paired, evaluate
from dsv4_jax.research.runs import Run
from dsv4_jax.research.scoring import score
from dsv4_jax.research.sources import Endpoint, Functional, Transformers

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
