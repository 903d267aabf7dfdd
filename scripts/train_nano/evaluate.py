"""python -m scripts.train_nano.evaluate: greedy accuracy on held-out tasks, through the engine."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import deepseek_recipe as recipe

from dsv4_jax import LLM, CompletionOutput, SamplingParams
from dsv4_jax.research import tasks
from dsv4_jax.research.tasks import Problem, ToolProblem

RECIPE_MODEL = "DeepSeek-V4-Pro"  # the recipe's name for the format that Flash and Pro share

GREEDY = SamplingParams(temperature=0, max_tokens=96)


def right_sums(llm: LLM, problems: Sequence[Problem], *, thinking: bool = False) -> int:
    replies = _ask(llm, problems, chat_template_kwargs={"thinking": thinking})
    return sum(tasks.final_answer(reply.text) == problem.answer for problem, reply in replies)


def right_recalls(llm: LLM, problems: Sequence[Problem]) -> int:
    return sum(reply.text == problem.reply for problem, reply in _ask(llm, problems))


def right_tool_calls(llm: LLM, problems: Sequence[ToolProblem]) -> int:
    """A reply must parse as exactly one call, with the city spelt as it was asked."""
    replies = _ask(llm, problems, tools=[tasks.WEATHER_TOOL])
    return sum(
        _parse_calls(reply.text) == [("get_weather", {"city": problem.city})]
        for problem, reply in replies
    )


def tokens_a_step(llm: LLM, problems: Sequence[Any], temperature: float, **options: Any) -> float:
    """The tokens after each reply's first, over the steps that gave them."""
    steps = llm.engine.metrics.drafting[0]
    before = steps.value
    replies = _ask(llm, problems, replace(GREEDY, temperature=temperature), **options)
    return sum(len(reply.token_ids) - 1 for _, reply in replies) / (steps.value - before)


def _ask(
    llm: LLM, problems: Sequence[Any], params: SamplingParams = GREEDY, **options: Any
) -> list[tuple[Any, CompletionOutput]]:
    chats = [[{"role": "user", "content": problem.question}] for problem in problems]
    results = llm.chat(chats, params, use_tqdm=False, **options)
    return [(problem, result.outputs[0]) for problem, result in zip(problems, results, strict=True)]


def _parse_calls(reply: str) -> list[tuple[str, Any]]:
    """The names and arguments that DeepSeek's own parser finds."""
    body = {
        "model": RECIPE_MODEL,
        "messages": [{"role": "user", "content": "?"}],
        "tools": [tasks.WEATHER_TOOL],
    }
    options = recipe.ConversionOptions(default_thinking_mode=False)
    request = recipe.ChatCompletionRequest(body).convert(options)
    generator = recipe.ChatCompletionRequest.chunk_generator(request, "reply", RECIPE_MODEL)
    parser = recipe.StreamProcessor(generator, request.parsing_options)
    response = recipe.ChatCompletionResponse("reply", RECIPE_MODEL, 0, 0, 0)
    end = recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop)
    for chunk in (recipe.InferenceChunk.ready(), recipe.InferenceChunk.text(reply), end):
        for event in parser.push(chunk):
            assert isinstance(event, recipe.ChatCompletionChunk)
            response.accumulate(event)
    calls = json.loads(response.to_json())["choices"][0]["message"].get("tool_calls") or []
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def report_drafts(model: str, drafts: int, count: int) -> None:
    all_verified = {"num_speculative_tokens": drafts, "enable_adaptive_verification": False}
    llm = LLM(model, speculative_config={"method": "mtp", **all_verified})
    asked: dict[str, tuple[Sequence[Any], Any]] = {
        "sums": (tasks.held_out_sums()[:count], None),
        "tool calls": (tasks.held_out_tool_calls(count), [tasks.WEATHER_TOOL]),
        "recall at 512 tokens": (tasks.held_out_recalls(count, 512), None),
    }
    for task, (problems, tools) in asked.items():
        cold, warm = (tokens_a_step(llm, problems, degrees, tools=tools) for degrees in (0, 1))
        print(f"{task:24} {cold:.2f} at temperature 0, {warm:.2f} at 1", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure nano on its held-out tasks.")
    parser.add_argument("--model", default="nano")
    parser.add_argument("--count", type=int, default=100, help="for each row but the first")
    parser.add_argument("--drafts", type=int, help="measure tokens a step with this many instead")
    options = parser.parse_args()
    if options.drafts:
        report_drafts(options.model, options.drafts, options.count)
        return
    llm, count, sums = LLM(options.model), options.count, tasks.held_out_sums()

    def report(task: str, right: int, asked: int) -> None:
        print(f"{task:24} {right:5} of {asked:5}  {right / asked:6.1%}", flush=True)

    report("sums", right_sums(llm, sums), len(sums))
    report("sums, thinking", right_sums(llm, sums[:count], thinking=True), len(sums[:count]))
    report("tool calls", right_tool_calls(llm, tasks.held_out_tool_calls(count)), count)
    for length in (512, 2048):
        problems = tasks.held_out_recalls(count, length)
        report(f"recall at {length:,} tokens", right_recalls(llm, problems), count)


if __name__ == "__main__":
    main()
