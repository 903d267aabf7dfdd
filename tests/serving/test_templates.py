"""Models that chat through their own templates, on every route."""

import io
import json

import pytest

import dsv4_jax
from dsv4_jax.client import Client
from dsv4_jax.text.formats import FROM_TEMPLATE
from serving.cli import main
from serving.rest.logprobs import TokenNamer
from tests.serving.callers import fetch, post
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_families import ARGUMENTS, CHAT, HI, ROUTES, TOOLS
from tests.text.made import PIECES, like_llama_2, like_qwen

CALL = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}\n</tool_call>"
THOUGHT, END = "<think>\nHm 🙂.\n</think>\n\n", "<|endoftext|>"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    tokenizer = like_qwen(tmp_path_factory.mktemp("qwen"), bos_token=None)
    with scripted_server(scripted_llm("glm", tokenizer, form=FROM_TEMPLATE)) as server:
        yield server


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tokenizer = like_llama_2(tmp_path_factory.mktemp("llama"))
    with scripted_server(scripted_llm("glm", tokenizer, form=FROM_TEMPLATE, eos_token_id=2)) as it:
        yield it


@pytest.mark.parametrize("ask", ROUTES)
def test_qwen_s_reply_is_parsed_and_goes_back_into_the_prompt_as_it_was_said(qwen, ask):
    qwen.say(said := f"{THOUGHT}Let me see.\n{CALL}\n{CALL}{END}")
    *reply, history = ask(qwen)
    assert reply == ["Hm 🙂.", "Let me see.", [("weather", ARGUMENTS)] * 2]
    asked = qwen.prompt()
    ask(qwen, history)
    results = f"<|user|><tool_response>rain</tool_response>{END}" * 2
    assert qwen.prompt() == f"{asked}{said}{results}<|assistant|>"


@pytest.mark.parametrize("ask", ROUTES)
def test_a_forced_call_of_qwen_follows_a_thought_unless_that_is_turned_off(qwen, ask, caplog):
    qwen.say(THOUGHT + CALL + END)
    assert ask(qwen, forced=True)[:3] == ("Hm 🙂.", "", [("weather", ARGUMENTS)])
    with pytest.raises((AssertionError, KeyError)):  # this device heeds no mask
        ask(qwen, forced=True, thinking=False)
    assert "failed in its grammar" in caplog.text
    assert qwen.prompt().endswith("<|assistant|><think>\n\n</think>\n\n")


@pytest.mark.parametrize("thought", [THOUGHT, ""])
def test_a_stream_counts_the_tokens_of_a_thought_that_the_reply_opens(qwen, thought):
    qwen.say(f"{thought}Yes.{END}")
    *chunks, last = post(
        qwen, CHAT, messages=HI, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(it["choices"][0]["delta"].get("content") or "" for it in chunks) == "Yes."
    expected = len(qwen.service.tokenizer.encode(thought.partition("</think>")[0]))
    assert last["usage"]["completion_tokens_details"]["reasoning_tokens"] == expected


def test_the_tokenizer_s_settings_say_whether_there_is_a_bos(qwen, llama):
    told = [json.loads(fetch(server, "/tokenizer_info")[1]) for server in (qwen, llama)]
    assert told == [{"eos_token": END}, {"bos_token": "<s>", "eos_token": "</s>"}]


def test_sentencepiece_s_spaces_and_bytes_are_streamed_as_they_continue_the_prompt(llama):
    llama.say("ab 🫠\n</s>")
    chunks = post(llama, "/v1/completions", prompt="hi", stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " ab 🫠\n"
    assert [PIECES[token] for token in llama.prompt_ids()] == ["<s>", "▁hi"]
    with Client(llama.target) as client:
        assert client.chat(HI).messages[0]["content"] == " ab 🫠\n"


def test_every_token_has_a_name_of_its_own_even_past_the_tokenizer(llama):
    names = [*map(TokenNamer(llama.service.tokenizer, as_ids=False).name, range(512))]
    assert len(set(names)) == len(names)
    assert [names[PIECES.index(it)] for it in ("▁hi", "<0x0A>", "<0x61>")] == [
        " hi",
        "\n",
        r"bytes:\x61",
    ]


def test_tools_that_a_template_cannot_serve_are_a_bad_request(llama):
    status, text = fetch(llama, CHAT, {"messages": HI, "tools": TOOLS})
    assert (status, "chat template shows no tools" in text) == (400, True)
    with Client(llama.target) as client, pytest.raises(ValueError, match="shows no tools"):
        client.chat(HI, tools=TOOLS)


def test_the_command_keeps_the_reply_of_a_model_that_cannot_think(tmp_path, monkeypatch):
    llm = scripted_llm(
        "glm", tokenizer := like_llama_2(tmp_path), form=FROM_TEMPLATE, eos_token_id=2
    )
    llm.engine.runner.lines = tokenizer.encode("ab</s>", add_special_tokens=False)
    monkeypatch.setattr(dsv4_jax, "LLM", lambda **_: llm)
    monkeypatch.setattr("sys.stdin", io.StringIO("A\nB\n"))
    assert main(["chat", "--thinking"]) == 0
    assert tokenizer.decode(llm.engine.runner.prompt) == "<s>[I] A [/I] ab</s>[I] B [/I]"
