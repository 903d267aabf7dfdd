"""What the shipped checkpoint can do on held-out problems, through the engine."""

import pytest

from dsv4_jax import LLM, research
from dsv4_jax.research import tasks
from scripts.train_nano import evaluate


@pytest.fixture(scope="module")
def llm():
    return LLM("nano")


@pytest.mark.slow
def test_recalls_a_fact_from_beyond_the_window_at_2048_tokens(llm):
    assert evaluate.right_recalls(llm, tasks.held_out_recalls(5, length=2048)) >= 4


@pytest.mark.slow
def test_recall_is_a_task_of_eval(llm):
    evaluation = research.evaluate(llm, "recall", limit=3)
    assert (evaluation.accuracy("strict"), evaluation.accuracy("flexible")) == (1, 1)


@pytest.mark.slow
def test_calls_the_tool_with_a_city_that_it_has_never_seen(llm):
    assert evaluate.right_tool_calls(llm, tasks.held_out_tool_calls(5)) >= 4


@pytest.mark.slow
def test_adds_in_thinking_mode(llm):
    assert evaluate.right_sums(llm, tasks.held_out_sums()[:4], thinking=True) == 4
