"""Follows the `gsm8k` task (version 3) of lm-eval 0.4.13, so that our score can equal its score.

The patterns are those of the task's YAML file.
"""

import re
from collections.abc import Sequence
from random import Random

from dsv4_jax.research.tasks import Problem

FEWSHOT_SEED = 1234
STOP = "Question:", "</s>", "<|im_end|>"
_STRICT = re.compile(r"#### (-?[0-9.,]+)")
_FLEXIBLE = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


def draw_examples(
    problems: Sequence[Problem], pool: Sequence[Problem], shots: int, *, same_file: bool
) -> list[list[Problem]]:
    """Draws each problem's examples afresh, from one stream of random numbers."""
    random, drawn = Random(FEWSHOT_SEED), []
    for problem in problems:
        examples = random.sample(pool, shots + same_file)
        if same_file:
            examples = [each for each in examples if each != problem][:shots]
            if len(examples) < shots:  # the file repeats this problem
                examples = random.sample([each for each in pool if each != problem], shots)
        drawn.append(examples)
    return drawn


def found_answers(reply: str) -> tuple[str | None, str | None]:
    """Returns what strict-match and flexible-extract find before the first stop string."""
    for stop in STOP:
        reply = reply.partition(stop)[0]
    return next(iter(_STRICT.findall(reply)), None), next(reversed(_FLEXIBLE.findall(reply)), None)


def is_right(found: str | None, problem: Problem) -> bool:
    """Compares text and not values, so 18.00 is not 18."""
    return found is not None and _normalised(found) == _normalised(problem.reply)


def _normalised(answer: str) -> str:
    result = re.sub("[,$]", "", answer).rpartition("#### ")[2]
    return re.sub(r"\.$", "", result).lower()
