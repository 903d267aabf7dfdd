"""Problems from a file or from `nano`'s tasks, and the prompts that ask them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from os import PathLike
from random import Random
from typing import Any, Self

from dsv4_jax.config.checks import check_integer
from dsv4_jax.research import tasks
from dsv4_jax.research.evaluation.answers import MARK
from dsv4_jax.research.records import File, Record, blaming, read_records
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.research.tasks import Problem

Problems = File | Iterable[Problem | Mapping[str, Any]]  # or the name of a task

SHOTS, GENERATED, RECALL_TOKENS = 5, 100, 512
NEXT_QUESTION = "Question:"
OPENERS = "<｜begin▁of▁sentence｜>", "[gMASK]", "<sop>"  # DeepSeek's, and GLM's two


@dataclass(frozen=True)
class Exam:
    problems: list[Problem]
    wheres: list[str]
    examples: list[Problem]  # with one to spare, for a problem that is among them
    shots: int
    chat: bool
    thinking: bool

    @classmethod
    def of(
        cls,
        given: Problems,
        examples: Problems | None,
        shots: int | None,
        limit: int | None,
        *,
        chat: bool,
        thinking: bool,
    ) -> Self:
        if shots is not None:
            check_integer("The number of shots", shots, least=0)
        if limit is not None:
            check_integer("limit", limit, least=1)
        if given == "sums":
            records = _read(tasks.held_out_sums()[: limit or GENERATED])
            pool = Random("shots").sample(tasks.training_sums(), max(shots or 0, SHOTS))
        elif given == "recall":
            records = _read(tasks.held_out_recalls(limit or GENERATED, RECALL_TOKENS))
            pool, chat = [], True
        else:
            records = _read(given)
            pool = [record.value for record in records]
        pool = pool if examples is None else [record.value for record in _read(examples)]
        wheres, problems = map(list, zip(*records[:limit], strict=True))
        # A problem is never its own example.
        pool = list({each.question: each for each in pool}.values())
        usable = len(pool) - bool({x.question for x in pool} & {x.question for x in problems})
        if (shots or 0) > usable:
            raise ValueError(f"{shots} shots were asked for, but there are {usable} examples.")
        shots = min(SHOTS, usable) if shots is None else shots
        return cls(problems, wheres, pool[: shots + 1], shots, chat or thinking, thinking)

    @property
    def stop(self) -> list[str]:
        return [] if self.chat else [NEXT_QUESTION]

    def prompt(self, problem: Problem, vocabulary: Vocabulary) -> list[int]:
        shown = [each for each in self.examples if each.question != problem.question][: self.shots]
        if self.chat:
            turns = [turn for x in shown for turn in (("user", x.question), ("assistant", x.reply))]
            turns.append(("user", problem.question))
            messages = [{"role": role, "content": content} for role, content in turns]
            return vocabulary.render_chat(messages, {"thinking": self.thinking})
        worked = [f"{NEXT_QUESTION} {each.question}\nAnswer: {each.reply}\n\n" for each in shown]
        tokens = vocabulary.encode(f"{''.join(worked)}{NEXT_QUESTION} {problem.question}\nAnswer:")
        # The models expect these, and their tokenizers do not add them.
        opening = [token for spelling in OPENERS for token in vocabulary.special(spelling)]
        return tokens if tokens[: len(opening)] == opening else opening + tokens


def _read(given: Problems) -> list[Record]:
    if isinstance(given, str | PathLike):
        records = read_records(given)
    else:
        records = [Record(f"problem {index}", each) for index, each in enumerate(given)]
    if not records:
        raise ValueError("There are no problems.")
    problems = []
    for where, value in records:
        with blaming(where):
            problems.append(Record(where, value if isinstance(value, Problem) else _problem(value)))
    return problems


def _problem(fields: Any) -> Problem:
    """As GSM8K has them: the answer is a working that ends in the mark and the result."""
    if not isinstance(fields, Mapping) or not {"question", "answer"} <= fields.keys():
        found = [*fields] if isinstance(fields, Mapping) else f"a {type(fields).__name__}"
        raise ValueError(f"A problem is an object with a question and an answer; this is {found}.")
    question, answer = fields["question"], fields["answer"]
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"The question must be text, not {question!r}.")
    if isinstance(answer, bool) or not isinstance(answer, str | int | float) or answer != answer:
        raise ValueError(f"The answer must be text or a number, not {answer!r}.")
    reply = answer.strip() if isinstance(answer, str) else f"{Decimal(str(answer)):f}"
    if not (result := reply.rpartition(MARK)[2].strip()):
        raise ValueError("The answer is empty.")
    return Problem(question.strip(), reply, result)
