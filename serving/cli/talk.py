"""Implements `dsv4 generate` and `dsv4 chat`. Standard output gets only the replies."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import dsv4_jax
from dsv4_jax import SamplingParams
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.text.chat import Message
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, START_OF_THOUGHT
from serving.cli import flags

STDIN = "Standard input"


def add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="a message to the model; - reads standard input")
    add("--raw", action="store_true", help="continue the text as it is, with no chat form")
    add_chat(parser)
    parser.set_defaults(run=generate)


def add_chat(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `chat`, all of which `generate` has too."""
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--thinking", action="store_true", help="reason before answering")
    flags.add_sampling(parser)
    flags.add_settings(parser)
    parser.set_defaults(run=chat)


def generate(args: argparse.Namespace) -> None:
    if args.raw and (args.system or args.thinking):
        raise ValueError("--system and --thinking belong to the chat form, which --raw turns off.")
    text = decode_text(_bytes(sys.stdin.read()), STDIN) if args.prompt == "-" else args.prompt
    if not text:
        raise ValueError("The prompt is empty.")
    llm, params = _load(args)
    prompt = text if args.raw else _render(llm, args, [{"role": "user", "content": text}])
    _print_reply(llm, prompt, params)


def chat(args: argparse.Namespace) -> None:
    """Runs a turn for each line of input. A turn that is interrupted or refused is forgotten."""
    llm, params = _load(args)
    llm.get_tokenizer()  # without one, say so before the first line is typed
    interactive = sys.stdin.isatty()
    if interactive:
        print("Ctrl-C stops a reply. Ctrl-D leaves.", file=sys.stderr)
    history: list[Message] = []
    for line in filter(None, map(str.strip, _lines(interactive))):
        messages = [*history, {"role": "user", "content": line}]
        try:
            reply = _print_reply(llm, prompt := _render(llm, args, messages), params)
        except (KeyboardInterrupt, ValueError) as error:
            if not interactive:
                raise
            print(error, file=sys.stderr)
        else:
            thinks = args.thinking and _opens_a_thought(prompt["prompt"], reply)
            history = [*messages, _assistant_message(reply, thinks)]


def _load(args: argparse.Namespace) -> tuple["dsv4_jax.LLM", SamplingParams]:
    flags.sampling_from(args, max_tokens=None)  # refuses a bad flag before the model loads
    llm = dsv4_jax.LLM(**flags.settings_from(args))
    return llm, flags.sampling_from(args, **llm.default_sampling)


def _lines(interactive: bool) -> Iterator[str]:
    """Yields each line as it arrives, since its writer may wait for the reply."""
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (data := _bytes(sys.stdin.readline())):
            return
        if json.detect_encoding(data) not in ("utf-8", "utf-8-sig"):
            data += _bytes(sys.stdin.read())  # a file: UTF-16 cannot be cut at a newline's byte
        yield from decode_text(data, STDIN).split("\n")


def _bytes(text: str) -> bytes:
    """Recovers what was on standard input, which `main` reads as UTF-8 without loss."""
    return text.encode(errors="surrogateescape")


def _render(llm: "dsv4_jax.LLM", args: argparse.Namespace, turns: list[Message]) -> dict[str, Any]:
    system = [{"role": "system", "content": args.system}] if args.system else []
    return llm.render_chat([*system, *turns], chat_template_kwargs={"thinking": args.thinking})


def _opens_a_thought(prompt: str, reply: str) -> bool:
    return prompt.rstrip().endswith(START_OF_THOUGHT) or reply.startswith(START_OF_THOUGHT)


def _assistant_message(reply: str, thinks: bool) -> Message:
    if not thinks:
        return {"role": "assistant", "content": reply}
    reasoning, _, answer = reply.removeprefix(START_OF_THOUGHT).partition(END_OF_THOUGHT)
    return {"role": "assistant", "content": answer, "reasoning_content": reasoning}


def _print_reply(llm: "dsv4_jax.LLM", prompt: str | dict[str, Any], params: SamplingParams) -> str:
    printed = ""
    with closing(llm.stream(prompt, params)) as outputs:
        for output in outputs:
            (reply,) = output.outputs
            print(reply.text[len(printed) :], end="", flush=True)
            printed = reply.text
    print(flush=True)
    if reply.finish_reason == "error":
        raise FloatingPointError("The model gave NaN or infinity.")
    if reply.finish_reason == "length" and len(reply.token_ids) != params.max_tokens:
        print(f"The reply reached max_model_len, {llm.max_model_len}.", file=sys.stderr)
    return printed
