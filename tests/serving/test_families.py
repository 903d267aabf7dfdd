"""Chat with GLM, V4.1 and V3.2 on every route."""

import io
import json
import shutil
import zipfile

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

import dsv4_jax
from dsv4_jax import SamplingParams
from dsv4_jax.client import Client
from dsv4_jax.text.tokenizer import Tokenizer
from serving.cli import main
from tests.serving.callers import fetch, post
from tests.serving.scripted import scripted_llm, scripted_server
from tests.text.guided import GLM, GOLDENS, NANO

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"zip": "9008", "days": 2}
CALL = (
    "<tool_call>weather<arg_key>zip</arg_key><arg_value>9008</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
)
ASKED = f"<|system|><tools>{json.dumps(FUNCTION)}</tools><|user|>Hi<|assistant|><think>"
OPENING = "[gMASK]<sop><|system|>Reasoning Effort: Max"


@pytest.fixture(scope="module")
def glm():
    with scripted_server(scripted_llm("glm", GLM)) as server:
        yield server


def by_chat(server, history=(), forced=False, thinking=None):
    """Each of these gives the thought, the text, the calls, and the history of the next turn."""
    fields = {"tool_choice": "required" if forced else None, "messages": [*HI, *history]}
    options = {"enable_thinking": thinking}
    (choice,) = post(server, CHAT, tools=TOOLS, chat_template_kwargs=options, **fields)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    return _of_message(choice["message"])


def by_grpc(server, history=(), forced=False, thinking=None):
    fields = {"tool_choice": "required" if forced else None, "tools": TOOLS}
    with Client(server.target) as client:
        params, options = SamplingParams(max_tokens=999), {"thinking": thinking}
        *_, last = client.stream_chat(
            [*HI, *history], params, chat_template_kwargs=options, **fields
        )
    return _of_message(last.messages[0])


def _of_message(message):
    calls = message["tool_calls"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in calls]
    made = [(it["function"]["name"], json.loads(it["function"]["arguments"])) for it in calls]
    return message.get("reasoning_content") or "", message["content"], made, [message, *results]


def by_responses(server, history=(), forced=False, thinking=None):
    fields = {"tools": [{"type": "function", **FUNCTION}], "input": [*HI, *history]}
    fields |= {"reasoning": {"effort": "none"}} if thinking is False else {}
    fields["tool_choice"] = {"type": "function", "name": "weather"} if forced else None
    response = post(server, RESPONSES, stream=True, **fields)[-1]["response"]
    assert {it["status"] for it in [response, *response["output"]]} == {"completed"}
    thought, text, calls = (
        [item for item in response["output"] if item["type"] == kind]
        for kind in ("reasoning", "message", "function_call")
    )
    results = [
        {"type": "function_call_output", "call_id": it["call_id"], "output": "rain"} for it in calls
    ]
    return (
        *("".join(item["content"][0]["text"] for item in items) for items in (thought, text)),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
        response["output"] + results,
    )


def by_messages(server, history=(), forced=False, thinking=None):
    fields = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 999}
    fields |= {"thinking": {"type": "disabled"}} if thinking is False else {}
    fields |= {"output_config": {"effort": "max"}} if thinking is False else {}
    fields |= {"tool_choice": {"type": "tool", "name": "weather"}} if forced else {}
    reply = post(server, MESSAGES, messages=[*HI, *history], **fields)
    assert reply["stop_reason"] == "tool_use"
    calls = [block for block in reply["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": it["id"], "content": "rain"} for it in calls]
    return (
        *("".join(it.get(kind, "") for it in reply["content"]) for kind in ("thinking", "text")),
        [(call["name"], call["input"]) for call in calls],
        [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}],
    )


ROUTES = by_chat, by_grpc, by_responses, by_messages


@pytest.mark.parametrize("ask", ROUTES)
def test_glm_thinks_and_calls_and_its_reply_goes_back_into_the_prompt_as_it_was_said(glm, ask):
    said = f"Hm 🙂.</think>Let me see.{CALL * 2}<|observation|>"
    glm.say(said)
    *reply, history = ask(glm)
    assert reply == ["Hm 🙂.", "Let me see.", [("weather", ARGUMENTS)] * 2]
    assert glm.prompt() == OPENING + ASKED
    ask(glm, history)
    results = "<tool_response>rain</tool_response>" * 2
    assert glm.prompt() == f"{OPENING}{ASKED}{said}{results}<|assistant|><think>"


@pytest.mark.parametrize("ask", ROUTES)
def test_glm_can_be_told_not_to_think(glm, ask):
    glm.say(f"{CALL}<|observation|>")
    assert ask(glm, thinking=False)[:3] == ("", "", [("weather", ARGUMENTS)])
    assert glm.prompt() == f"[gMASK]<sop>{ASKED}</think>"


@pytest.mark.parametrize("ask", ROUTES)
def test_a_forced_call_of_glm_follows_its_thought_and_nothing_else_may(glm, ask, caplog):
    glm.say(f"Hm.</think>{CALL}<|observation|>")
    assert ask(glm, forced=True)[:3] == ("Hm.", "", [("weather", ARGUMENTS)])
    glm.say(f"Hm.</think>No.{CALL}<|observation|>")  # this device heeds no mask
    with pytest.raises((AssertionError, KeyError)):
        ask(glm, forced=True)
    assert "failed in its grammar" in caplog.text


@pytest.mark.parametrize("stop", ["<|endoftext|>", "<|user|>", "<|observation|>"])
def test_each_of_glm_s_stop_tokens_ends_a_reply_with_a_format_or_without(glm, stop):
    glm.say(f'Hm.</think>{{"a": 1}}{stop}more')
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    for asked in None, form:
        reply = post(glm, CHAT, messages=HI, response_format=asked, max_tokens=50)
        (choice,) = reply["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ('{"a": 1}', "stop")
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3


def test_with_no_tool_to_call_glm_s_markup_is_text(glm):
    glm.say(f"</think>{CALL}<|user|>")
    (choice,) = post(glm, CHAT, messages=HI, tools=TOOLS, tool_choice="none")["choices"]
    assert choice["message"]["content"] == CALL
    assert "weather" not in glm.prompt()


def test_a_message_of_glm_is_continued_in_its_thought_or_after_it(glm):
    glm.say("\nb<|user|>")
    for begun, prompt, part in [
        ({"content": "", "reasoning_content": "a"}, "<think>a", "reasoning_content"),
        ({"content": "a", "reasoning_content": "r"}, "<think>r</think>a", "content"),
    ]:
        messages = [*HI, {"role": "assistant", "prefix": True, **begun}]
        assert post(glm, CHAT, messages=messages)["choices"][0]["message"][part] == "\nb"
        assert glm.prompt().endswith(f"Hi<|assistant|>{prompt}")


def test_a_template_s_own_variables_reach_it_from_a_request_or_from_the_server_s_default():
    earlier = [*HI, {"role": "assistant", "content": "a", "reasoning": "kept"}, *HI]
    defaults = {"clear_thinking": False, "reasoning_effort": "high"}
    llm = scripted_llm("glm", GLM)
    with scripted_server(llm, default_chat_template_kwargs=defaults) as server:
        server.say("<|user|>")
        post(server, CHAT, messages=earlier)
        assert server.prompt() == llm.render_chat(earlier, chat_template_kwargs=defaults)["prompt"]
        assert "High" in server.prompt()
        assert "kept" in server.prompt()
        with Client(server.target) as client:
            client.chat(earlier, chat_template_kwargs={"clear_thinking": True})
            assert "kept" not in server.prompt()
            with pytest.raises(ValueError, match="clean_thinking"):
                client.chat(HI, chat_template_kwargs={"clean_thinking": True})


def test_a_router_is_sent_the_template(glm):
    with grpc.insecure_channel(glm.target) as channel:
        chunks = VllmEngineStub(channel).GetTokenizer(common_pb2.GetTokenizerRequest())
        archive = zipfile.ZipFile(io.BytesIO(b"".join(chunk.data for chunk in chunks)))
    assert archive.read("chat_template.jinja") == (GOLDENS / "glm/chat_template.jinja").read_bytes()


def test_the_command_chats_with_glm(monkeypatch, capsys):
    llm = scripted_llm("glm", GLM)
    llm.engine.runner.lines = GLM.encode("Hm.</think>Yes.<|user|>")
    monkeypatch.setattr(dsv4_jax, "LLM", lambda **_: llm)
    monkeypatch.setattr("sys.stdin", io.StringIO("A\nB\n"))
    assert main(["chat", "--thinking"]) == 0
    assert capsys.readouterr().out == "Hm.</think>Yes.\n" * 2
    turns = "<|user|>A<|assistant|><think></think>Yes.<|user|>B<|assistant|><think>"
    assert GLM.decode(llm.engine.runner.prompt) == OPENING + turns


def dsml(block, gap=""):
    lines = [
        f"\n\n<@{block}>",
        f'<@{gap}invoke name="weather">',
        f'<@{gap}parameter name="zip" string="true">9008</@{gap}parameter>',
        f'<@{gap}parameter name="days" string="false">2</@{gap}parameter>',
        f"</@{gap}invoke>\n</@{block}><｜end▁of▁sentence｜>",
    ]
    return "\n".join(lines).replace("@", "｜DSML｜")


def like_nano(folder, *more):
    """Its tokenizer, with `more` added tokens."""
    content = json.loads(NANO.path.read_text())
    last = content["added_tokens"][-1]
    content["added_tokens"] += [last | {"id": 1024 + i, "content": x} for i, x in enumerate(more)]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return Tokenizer(folder / "tokenizer.json")


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    tokenizer = like_nano(tmp_path_factory.mktemp("v41"), "<｜System｜>")
    with scripted_server(scripted_llm("v41", tokenizer, vocab_size=1025)) as it:
        yield it


@pytest.mark.parametrize("ask", ROUTES)
def test_v41_has_an_encoding_and_a_markup_of_its_own(v41, ask):
    said = dsml(" calls", " ")
    v41.say(said)
    *reply, history = ask(v41)
    assert reply == ["", "", [("weather", ARGUMENTS)]]
    v41.say(said.partition("calls>\n")[2])  # the prompt opens it
    assert ask(v41, history, forced=True)[2] == [("weather", ARGUMENTS)]
    assert "<｜System｜>" in v41.prompt()
    assert said in v41.prompt()


IMAGE = "data:image/png;base64,AAAA"
SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def user(*parts, **more):
    return [{"role": "user", "content": list(parts), **more}]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": IMAGE}})}),
        (CHAT, {"messages": user({"type": "text", "text": "Look"}, images=["AAAA"])}),
        (RESPONSES, {"input": user({"type": "input_image", "image_url": IMAGE})}),
        (MESSAGES, {"messages": user(SOURCE), "max_tokens": 1}),
        (
            MESSAGES,
            {"messages": user({"type": "tool_result", "content": [SOURCE]}), "max_tokens": 1},
        ),
    ],
)
def test_v41_refuses_images(v41, route, body):
    status, text = fetch(v41, route, body)
    assert status == 400
    assert "reads only text" in text


def test_a_prompt_with_an_image_beside_it_is_refused():
    with pytest.raises(ValueError, match="reads only text"):
        scripted_llm("v41", NANO).generate({"prompt": "Look", "multi_modal_data": {"image": b""}})


def test_v32_chats_as_released_and_calls_in_its_own_markup():
    with scripted_server(scripted_llm("v32", NANO, vocab_size=1024)) as server:
        server.say(said := dsml("function_calls"))
        for ask in ROUTES:
            *reply, history = ask(server, forced=True)
            assert reply == ["", "", [("weather", ARGUMENTS)]]
            ask(server, history)
            results = "\n\n<function_results>\n<result>rain</result>\n</function_results>"
            assert server.prompt().endswith(f"{said}{results}\n\n</think>")


def test_a_template_that_is_given_replaces_the_family_s_format():
    template = "<｜User｜>{{ messages[0].content }}<｜Assistant｜>"
    with scripted_server(scripted_llm("v32", NANO, template=template, vocab_size=1024)) as server:
        server.say("<think>Hm.</think>" + dsml("function_calls"))
        for ask in ROUTES:
            assert ask(server)[:3] == ("Hm.", "", [("weather", ARGUMENTS)])
            assert server.prompt() == "<｜User｜>Hi<｜Assistant｜>"


def test_glm_without_its_template_serves_all_but_chat(tmp_path):
    tokenizer = Tokenizer(tmp_path / shutil.copy(GLM.path, tmp_path))
    with scripted_server(scripted_llm("glm", tokenizer)) as server:
        server.say("<|user|>")
        post(server, "/v1/completions", prompt="Hi")
        status, text = fetch(server, CHAT, {"messages": HI})
        assert (status, "no chat_template.jinja" in text) == (400, True)


def test_python_gets_the_reply_parsed_beside_its_text():
    llm, said = scripted_llm("glm", GLM), f"Hm.</think>So.{CALL}"
    llm.engine.runner.lines = GLM.encode(f"{said}<|observation|>")
    params = SamplingParams(max_tokens=999, n=2)
    (output,) = llm.chat(HI, params, tools=TOOLS, tool_choice="auto", use_tqdm=False)
    assert [choice.text for choice in output.outputs] == [said] * 2
    parsed = [_of_message(message)[:3] for message in output.messages]
    assert parsed == [("Hm.", "So.", [("weather", ARGUMENTS)])] * 2
