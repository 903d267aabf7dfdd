"""Tokens, text and chat prompts equal those of transformers."""

import random

import pytest

from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.chat.messages import read_conversation
from dsv4_jax.text.formats import FROM_TEMPLATE
from tests.text.made import like_llama_2, like_qwen
from tests.text.pretrained import SMOLLM2, hub_tokenizer

transformers = pytest.importorskip("transformers", reason="needs the transformers extra")
pytestmark = [pytest.mark.slow, pytest.mark.notebooks]

MADE = {
    "llama 2": like_llama_2,
    "legacy llama 2": lambda folder: like_llama_2(folder, legacy=True, add_bos_token=False),
    "qwen": lambda folder: like_qwen(folder, tokenizer_class="PreTrainedTokenizerFast"),
}
WORDS = ["hi", "ab", "The", "otter's", "naïve", "e\u0301", "日本語", "🫠", "1234", "3.5", "<", "|>"]
WORDS += [" ", " ", " ", "  ", "\n", "\n\n", "\t", ", ", "."]
FUNCTION = {"name": "f", "description": "é", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module", params=[SMOLLM2, *MADE])
def both(request, tmp_path_factory):
    make = MADE.get(name := request.param)
    ours = make(tmp_path_factory.mktemp("made")) if make else hub_tokenizer(name)
    return ours, transformers.AutoTokenizer.from_pretrained(ours.path.parent if make else name)


def text(rng, words=WORDS):
    return "".join(rng.choices(words, k=rng.randrange(1, 12)))


def test_texts_have_the_same_tokens_and_tokens_the_same_text(both):
    (ours, theirs), rng = both, random.Random(0)
    for _ in range(300):
        written = text(rng, [*WORDS, *list(ours.markers)[:3]])
        for special in True, False:
            tokens = theirs.encode(written, add_special_tokens=special)
            assert ours.encode(written, special) == tokens, written
            assert ours.decode(tokens, special) == theirs.decode(
                tokens, skip_special_tokens=special
            )


def conversation(rng, has_tools):
    messages = [{"role": "system", "content": text(rng)}] * rng.randrange(2)
    for _ in range(rng.randrange(3)):
        messages += [{"role": role, "content": text(rng)} for role in ("user", "assistant")]
    messages.append({"role": "user", "content": text(rng)})
    if has_tools:
        calls = [{"function": {"name": "f", "arguments": {"a": text(rng)}}} for _ in range(2)]
        said = {"content": text(rng), "reasoning_content": text(rng), "tool_calls": calls}
        messages += [{"role": "assistant", **said}, *[{"role": "tool", "content": text(rng)}] * 2]
    return messages


def test_chats_have_the_same_tokens(both):
    (ours, theirs), rng = both, random.Random(0)
    encoder = FROM_TEMPLATE.encoder(ours)
    for _ in range(200):
        has_tools = "<tool_call>" in ours.markers and rng.random() < 0.5
        messages = conversation(rng, has_tools)
        tools = [{"type": "function", "function": FUNCTION}] if has_tools else None
        options = rng.choice([{}, {"enable_thinking": False}, {"enable_thinking": True}])
        ending = {"add_generation_prompt": rng.random() < 0.8}
        if rng.random() < 0.3:
            messages.append({"role": "assistant", "content": "So" + text(rng)})
            ending = {"add_generation_prompt": False, "continue_final_message": True}
        expected = theirs.apply_chat_template(messages, tools=tools, **ending, **options)
        read = read_conversation(messages, tools, thinking=Thinking.from_options(options), **ending)
        assert encoder.prepare(read).tokens == expected["input_ids"], (messages, ending)


def test_a_marker_that_a_user_types_stays_text(both):
    ours, _ = both
    encode, markers = FROM_TEMPLATE.encoder(ours).encode, set(ours.markers.values())
    (_, harmless), (prompt, tokens) = (
        encode([{"role": "user", "content": typed}]) for typed in ("hi", " ".join(ours.markers))
    )
    assert [it for it in tokens if it in markers] == [it for it in harmless if it in markers]
    assert " ".join(ours.markers) in prompt
    assert " ".join(ours.markers) in ours.decode(tokens)
