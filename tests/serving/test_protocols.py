"""What stock clients send, in each protocol, against scripted replies."""

import copy
import json
import random

import pytest

from dsv4_jax import SamplingParams
from dsv4_jax.client import Client
from tests.serving.callers import fetch, post, strict_json
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_families import (
    ARGUMENTS,
    CALL,
    CHAT,
    FUNCTION,
    HI,
    MESSAGES,
    RESPONSES,
    ROUTES,
    SCHEMA,
    TOOLS,
    dsml,
)
from tests.text.conversations import random_chat
from tests.text.guided import GLM, NANO

COMPLETIONS, COUNT = "/v1/completions", "/v1/messages/count_tokens"
END, LIMIT = "<｜end▁of▁sentence｜>", 4096
SAID = dsml("tool_calls")
PLAIN = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HI},
    RESPONSES: {"input": HI},
    MESSAGES: {"messages": HI, "max_tokens": 999},
}


@pytest.fixture(scope="module")
def v4():
    with scripted_server(scripted_llm("deepseek-v4/dspark", NANO, vocab_size=1024)) as server:
        yield server


@pytest.fixture(scope="module")
def glm():
    with scripted_server(scripted_llm("glm", GLM)) as server:
        yield server


def refusal(server, route, **fields):
    status, text = fetch(server, route, PLAIN[route] | fields)
    assert status == 400, text
    return json.loads(text)["error"]


def item(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": parts}


def test_a_turn_in_the_shape_of_codex_s(v4):
    asked = {
        "input": [item("developer", "A"), item("developer", "B", "C"), item("user", "D"), *HI],
        "tools": [
            {"type": "namespace", "name": "sky", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "function", "name": "wait", "strict": False, "parameters": {}},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto", "effort": "low"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"thread_id": "1"},
        "prompt_cache_key": "1",
        "store": False,
        "stream": True,
    }
    v4.say(said := "Hm.</think>So." + SAID.replace("weather", "sky__weather"))
    *_, call = output = post(v4, RESPONSES, **asked)[-1]["response"]["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    assert json.loads(call["arguments"]) == ARGUMENTS
    first = v4.prompt()
    assert "A\n\nB\n\nC\n\n## Tools" in first
    assert "web_search" not in first

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}
    asked["input"] += [*output, item("developer", "Approved."), {"type": "new_kind"}, result]
    post(v4, RESPONSES, **asked)
    ending = "<｜User｜>Approved.<｜User｜><tool_result>rain</tool_result><｜Assistant｜><think>"
    assert v4.prompt() == first + said + ending


@pytest.mark.parametrize("name", ["apply_patch", "run"])
def test_a_custom_tool_is_called_with_plain_text(glm, name):
    said = (
        f'</think><tool_call>{name}<arg_key>input</arg_key><arg_value>"a"\n</arg_value></tool_call>'
    )
    glm.say(f"{said}<|observation|>")
    tools = [{"type": "custom", "name": name}]
    (call,) = post(glm, RESPONSES, input=HI, tools=tools)["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", '"a"\n')
    post(glm, RESPONSES, input=[*HI, call], tools=tools)
    assert said in glm.prompt()


def test_a_turn_in_the_shape_of_opencode_s(v4):
    messages = [{"role": "system", "content": "A"}, *HI, *HI]
    asked = {"tools": TOOLS, "tool_choice": "auto", "stream_options": {"include_usage": True}}
    v4.say(SAID)
    *chunks, counted = post(v4, CHAT, messages=messages, stream=True, max_tokens=999, **asked)
    first, *rest = [c for it in chunks for c in it["choices"][0]["delta"].get("tool_calls", ())]
    function = first["function"] | {
        "arguments": "".join(it["function"]["arguments"] for it in rest)
    }
    assert json.loads(function["arguments"]) == ARGUMENTS
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert counted["usage"]["completion_tokens"] == len(NANO.encode(SAID))

    before, call = v4.prompt(), {"id": first["id"], "type": "function", "function": function}
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": first["id"], "content": "rain"})
    post(v4, CHAT, messages=messages, stream=True, **asked)
    assert v4.prompt().startswith(f"{before}{SAID}<｜User｜><tool_result>rain")


def test_messages_passes_over_hints_and_blocks_that_hold_no_text(v4):
    v4.say(END)
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "A")]
    blocks = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "B"}]
    asked = {
        "system": system,
        "messages": [*HI, {"role": "assistant", "content": blocks}, *HI],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": []},
        "max_tokens": 9,
    }
    post(v4, MESSAGES, **asked)
    turns = f"A<｜User｜>Hi<｜Assistant｜></think>B{END}<｜User｜>Hi<｜Assistant｜><think>"
    assert v4.prompt() == "<｜begin▁of▁sentence｜>" + turns
    assert post(v4, COUNT, **asked) == {"input_tokens": len(NANO.encode(v4.prompt()))}


@pytest.mark.parametrize("route", PLAIN)
def test_an_unknown_field_is_logged_once_but_a_slip_or_a_lost_feature_is_refused(v4, route, caplog):
    v4.say(END)
    hints = {f"new_{route}": 1, "request_id": "1", "store": True, "use_beam_search": False}
    for _ in range(2):
        post(v4, route, **PLAIN[route], **hints)
    assert caplog.text.count(f"new_{route}") == 1
    for name, meant in (
        ("temprature", "temperature"),
        ("topP", "top_p"),
        ("guided_json", "structured"),
    ):
        error = refusal(v4, route, **{name: 1})
        assert (error["param"], meant in error["message"]) == (name, True)


@pytest.mark.parametrize("route", PLAIN)
def test_an_overflow_is_worded_as_agents_expect_and_truncation_avoids_it(v4, route):
    text = "🙂" * 1100
    messages = [{"role": "user", "content": text}]
    field = next(iter(PLAIN[route]))
    given = {field: text if route == COMPLETIONS else messages}
    count = post(v4, "/tokenize", **(given if route == COMPLETIONS else {"messages": messages}))[
        "count"
    ]
    error = refusal(v4, route, **given)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"prompt is too long: {count} tokens > {LIMIT} maximum")
    assert refusal(v4, route, **{field: given[field] * 200})["code"] == error["code"]
    v4.say(END)
    post(v4, route, **PLAIN[route] | given, truncate_prompt_tokens=8, bad_words=["x"], priority=1)
    assert len(v4.prompt_ids()) == 8


@pytest.mark.parametrize("ask", ROUTES)
def test_v4_may_think_before_a_forced_call(ask):
    llm = scripted_llm("deepseek-v4/mtp", NANO, vocab_size=1024)
    with scripted_server(llm, default_chat_template_kwargs={"thinking": True}) as server:
        server.say("Hm.</think>" + SAID)
        assert ask(server, forced=True)[:3] == ("Hm.", "", [("weather", ARGUMENTS)])
        assert "Reasoning Effort" not in server.prompt()


def test_a_last_message_is_continued_in_every_protocol(v4):
    v4.say(f" 85{END}")
    begun = {"role": "assistant", "content": "It is"}
    for route, fields in [
        (CHAT, {"continue_final_message": True, "add_generation_prompt": False}),
        (MESSAGES, {"max_tokens": 9}),
        (RESPONSES, {"input": [*HI, begun | {"status": "incomplete"}], "messages": None}),
    ]:
        assert '" 85"' in json.dumps(post(v4, route, **{"messages": [*HI, begun]} | fields))
        assert v4.prompt().endswith("Hi<｜Assistant｜></think>It is")
    with Client(v4.target) as client:
        assert (
            client.chat([*HI, begun], continue_final_message=True).messages[0]["content"] == " 85"
        )
    assert v4.prompt().endswith("</think>It is")


def test_json_object_needs_no_word_in_the_prompt(v4):
    v4.say("{}" + END)
    reply = post(v4, CHAT, messages=HI, response_format={"type": "json_object"})
    assert reply["choices"][0]["message"]["content"] == "{}"


def test_the_checkpoint_s_defaults_apply_to_what_a_request_leaves_out():
    llm = scripted_llm("glm", GLM, sampling={"top_p": 0.5, "max_tokens": 3})
    llm.engine.runner.lines = GLM.encode("a")
    assert llm.get_default_sampling_params() == SamplingParams(top_p=0.5, max_tokens=3)
    assert len(llm.chat(HI, use_tqdm=False)[0].outputs[0].token_ids) == 3
    with scripted_server(llm) as server:
        for given, expected in ({}, (0.5, 3)), ({"top_p": 1, "max_output_tokens": 5}, (1, 5)):
            response = post(server, RESPONSES, input="Hi", **given)
            assert (response["top_p"], response["usage"]["output_tokens"]) == expected


def as_responses(messages, tools):
    items = []
    for it in messages:
        if it["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": it["tool_call_id"],
                    "output": it["content"],
                }
            )
            continue
        if thought := it.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"text": thought}]})
        items.append({"role": it["role"], "content": it["content"]})
        for call in it.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return {"input": items, "tools": [{"type": "function", **it["function"]} for it in tools]}


def as_messages(messages, tools):
    def message(it):
        if it["role"] == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": it["tool_call_id"],
                "content": it["content"],
            }
            return {"role": "user", "content": [result]}
        blocks = [{"type": "thinking", "thinking": it.get("reasoning_content")}]
        blocks += [{"type": "text", "text": it["content"]}] * (it["content"] is not None)
        for call in it.get("tool_calls", ()):
            name, arguments = call["function"].values()
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {"role": it["role"], "content": blocks}

    declared = [it["function"] | {"input_schema": it["function"].get("parameters")} for it in tools]
    return {"messages": list(map(message, messages)), "tools": declared, "max_tokens": 1}


@pytest.mark.parametrize("model", ["v4", "glm"])
def test_any_valid_history_gives_the_same_prompt_on_every_route(request, model):
    server = request.getfixturevalue(model)
    server.say("a")
    with Client(server.target) as client:
        for seed in range(25):
            messages, tools, options = random_chat(seed)
            chat, shared = {"messages": messages, "tools": tools}, {"chat_template_kwargs": options}
            tokens = post(server, "/tokenize", **chat, **shared)["tokens"]
            assert post(server, COUNT, **as_messages(messages, tools), **shared)[
                "input_tokens"
            ] == len(tokens)
            output = client.chat(messages, SamplingParams(max_tokens=1), tools=tools, **shared)
            assert output.prompt_token_ids == tokens
            expected = server.prompt()
            for route, body in [
                (CHAT, chat | {"max_tokens": 1}),
                (RESPONSES, as_responses(messages, tools) | {"max_output_tokens": 1}),
                (MESSAGES, as_messages(messages, tools)),
            ]:
                post(server, route, **body, **shared)
                assert server.prompt() == expected, (seed, route)


ODD = None, True, 0, -1, 1.5, 10**30, "", "x", "function", [], [None], [[]], [{}], {}, {"type": []}


def spoilt(body, rng):
    """`body` with one value, at any depth, replaced by an odd one or left out."""
    places, pending = [], [body := copy.deepcopy(body)]
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] * isinstance(parent[key], dict | list)
    parent, key = rng.choice(places)
    parent[key] = rng.choice(ODD)
    if rng.random() < 0.1:
        del parent[key]
    return body


def full_bodies():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    said = {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": [call]}
    history = [
        *HI,
        said,
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "c"}]},
    ]
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    form = {"type": "json_schema", "schema": SCHEMA}
    chat = {
        "messages": history,
        "tools": tools,
        "chat_template_kwargs": {"reasoning_effort": "low"},
    }
    chat |= {
        "tool_choice": {"function": {"name": "weather"}},
        "response_format": form | {"json_schema": form},
    }
    responses = as_responses(history, tools) | {
        "text": {"format": form},
        "reasoning": {"effort": "low"},
    }
    responses["tools"] += [
        {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}
    ]
    responses["tool_choice"] = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"name": "weather"}],
    }
    messages = as_messages(history, TOOLS) | {"system": [{"type": "text", "text": "s"}]}
    messages |= {
        "thinking": {"type": "enabled"},
        "tool_choice": {"type": "any"},
        "output_config": {"format": form},
    }
    sampling = {
        "stream": True,
        "seed": 1,
        "logit_bias": {"5": 1},
        "bad_words": ["x"],
        "priority": 0,
        "truncate_prompt_tokens": 9,
    }
    return {
        COMPLETIONS: sampling | {"prompt": [[5], [6]], "echo": True, "n": 2, "stop": ["x"]},
        CHAT: chat | sampling,
        RESPONSES: responses | sampling,
        MESSAGES: messages | sampling,
        COUNT: messages,
        "/tokenize": chat,
        "/detokenize": {"tokens": [5, 6]},
    }


@pytest.mark.parametrize("model", ["v4", "glm"])
@pytest.mark.parametrize("route", full_bodies())
def test_a_malformed_body_is_taken_or_refused_but_never_fails_the_server(
    request, model, route, caplog
):
    server, rng, body = request.getfixturevalue(model), random.Random(0), full_bodies()[route]
    server.say({"v4": END, "glm": "<|user|>"}[model])
    assert fetch(server, route, body)[0] == 200
    statuses = set()
    for _ in range(150):
        status, text = fetch(server, route, bad := spoilt(body, rng))
        assert status in (200, 400), (bad, text)
        statuses.add(status)
    assert statuses == {200, 400}
    assert "A request failed" not in caplog.text


@pytest.mark.parametrize("model", ["v4", "glm"])
def test_wherever_a_reply_stops_each_protocol_gives_the_same_json_arguments(request, model):
    server = request.getfixturevalue(model)
    said, end = {"v4": (SAID.removesuffix(END), END), "glm": ("</think>" + CALL, "<|user|>")}[model]
    tools = {CHAT: TOOLS, RESPONSES: TOOLS, MESSAGES: [{"name": "weather", "input_schema": SCHEMA}]}
    for length in range(0, len(said), 7):
        server.say(said[:length] + end)
        chat, response, message = (
            post(server, route, **PLAIN[route], tools=tools[route]) for route in tools
        )
        calls = chat["choices"][0]["message"].get("tool_calls", ())
        made = [strict_json(call["function"]["arguments"]) for call in calls]
        assert made == [json.loads(it["arguments"]) for it in response["output"] if "call_id" in it]
        assert made == [block["input"] for block in message["content"] if "input" in block]
    assert made == [ARGUMENTS]
