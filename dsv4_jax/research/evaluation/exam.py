"""Chooses the problems and their worked examples, and writes the prompts that ask them."""

from dataclasses import dataclass
from itertools import takewhile
from random import Random
from typing import Any, Self

from dsv4_jax.config.checks import check_integer, error_context
from dsv4_jax.research import tasks
from dsv4_jax.research.evaluation import lm_eval as harness
from dsv4_jax.research.evaluation.problems import ProblemRecord, Problems, read_problems
from dsv4_jax.research.records.chats import Chat
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.research.tasks import Problem

Records = list[ProblemRecord]

SHOTS, GENERATED, RECALL_TOKENS = 5, 100, 512
NEXT_QUESTION = "Question:"
OPENERS = "<｜begin▁of▁sentence｜>", "[gMASK]", "<sop>"  # DeepSeek's, and GLM's two


@dataclass(frozen=True)
class Exam:
    """Holds the problems to ask, their worked examples, and the form in which to ask them."""

    posed: Records
    examples: list[list[Problem]]  # for each problem
    chat: bool
    thinking: bool
    lm_eval: bool  # whether to ask and mark as lm-eval does

    @classmethod
    def of(
        cls,
        problems: Problems,
        fewshot: Problems | None,
        shots: int | None,
        limit: int | None,
        *,
        chat: bool,
        thinking: bool,
        lm_eval: bool = False,
    ) -> Self:
        """Reads the problems and chooses their examples. The arguments are those of `evaluate`."""
        if shots is not None:
            check_integer("The number of shots", shots, least=0)
        if limit is not None:
            check_integer("limit", limit, least=1)
        if problems == "sums":
            posed = read_problems(tasks.held_out_sums()[: limit or GENERATED])
            sums = Random("shots").sample(tasks.training_sums(), max(shots or 0, SHOTS))
            pool = read_problems(sums)
        elif problems == "recall":
            posed = read_problems(tasks.held_out_recalls(limit or GENERATED, RECALL_TOKENS))
            pool, chat = [], True
        else:
            posed = pool = read_problems(problems)
        pool = pool if fewshot is None else read_problems(fewshot)
        selected = posed[:limit]
        chat = chat or thinking or any(each.chat for each in selected)
        # An example is shown as one question and its reply, which a longer conversation is not.
        if fewshot is not None and (long := next(filter(_has_history, pool), None)):
            raise ValueError(f"{long.where}: an example has one question, and no earlier turns.")
        pool = [each for each in pool if not _has_history(each)]
        same_file = fewshot is None and problems != "sums"
        examples = _examples(selected, pool, shots, lm_eval=lm_eval, same_file=same_file)
        return cls(selected, examples, chat, thinking, lm_eval)

    @property
    def problems(self) -> list[Problem]:
        return [each.problem for each in self.posed]

    @property
    def stop(self) -> list[str]:
        if self.lm_eval:
            return [] if self.thinking else [*harness.STOP]  # a thought may restate the question
        return [] if self.chat else [NEXT_QUESTION]

    def prompts(self, vocabulary: Vocabulary) -> list[list[int]]:
        write, prompts = self._as_chat if self.chat else self._as_text, []
        for posed, examples in zip(self.posed, self.examples, strict=True):
            with error_context(posed.where):
                prompts.append(write(posed, examples, vocabulary))
        return prompts

    def _as_text(
        self, posed: ProblemRecord, examples: list[Problem], vocabulary: Vocabulary
    ) -> list[int]:
        worked = "".join(f"{_framed(each)} {each.reply}\n\n" for each in examples)
        if self.lm_eval:
            text, local = worked + _framed(posed.verbatim), vocabulary.local
            return (
                local.encode(text, add_special_tokens=False) if local else vocabulary.encode(text)
            )
        tokens = vocabulary.encode(worked + _framed(posed.problem))
        # The models expect these, and their tokenizers do not add them.
        opening = [token for spelling in OPENERS for token in vocabulary.special(spelling)]
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _as_chat(
        self, posed: ProblemRecord, examples: list[Problem], vocabulary: Vocabulary
    ) -> list[int]:
        def user(problem: Problem) -> dict[str, str]:
            content = _framed(problem) if self.lm_eval else problem.question
            return {"role": "user", "content": content}

        question = user(posed.verbatim if self.lm_eval else posed.problem)
        messages, tools, options = posed.chat or Chat([question])
        options = dict(options or {})
        for key in ("thinking", "enable_thinking"):
            if options.pop(key, self.thinking) != self.thinking:
                raise ValueError(
                    f"Its {key} is not the run's. --thinking sets it for all problems."
                )
        *earlier, _ = messages
        turns = list(takewhile(_is_system, earlier))
        history = earlier[len(turns) :]
        for example in examples:
            turns += [user(example), {"role": "assistant", "content": example.reply}]
        options["thinking"] = self.thinking
        return vocabulary.render_chat(Chat([*turns, *history, question], tools, options))


def _examples(
    selected: Records, pool: Records, shots: int | None, *, lm_eval: bool, same_file: bool
) -> list[list[Problem]]:
    """Chooses each problem's examples, by default the first of the pool other than itself."""
    distinct = {each.problem.question: each.problem for each in pool}
    usable = len(distinct) - any(each.problem.question in distinct for each in selected)
    if (shots or 0) > usable:
        raise ValueError(f"{shots} shots were asked for, but there are {usable} examples.")
    shots = min(SHOTS, usable) if shots is None else shots
    if lm_eval and shots:
        problems, examples = ([each.verbatim for each in side] for side in (selected, pool))
        return harness.draw_examples(problems, examples, shots, same_file=same_file)
    first = list(distinct.values())[: shots + 1]
    return [[x for x in first if x.question != each.problem.question][:shots] for each in selected]


def _framed(problem: Problem) -> str:
    return f"{NEXT_QUESTION} {problem.question}\nAnswer:"


def _is_system(message: Any) -> bool:
    return message.get("role") in ("system", "developer")


def _has_history(posed: ProblemRecord) -> bool:
    return posed.chat is not None and not all(map(_is_system, posed.chat.messages[:-1]))
