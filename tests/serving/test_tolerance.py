"""Spellings that vLLM takes, and content of kinds that we do not know, against scripted replies."""

import json

import pytest

from tests.serving.callers import fetch, post
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_families import CHAT, HI, MESSAGES, RESPONSES
from tests.serving.test_protocols import END, PLAIN, refusal
from tests.text.guided import NANO


@pytest.fixture(scope="module")
def v4():
    with scripted_server(scripted_llm("deepseek-v4/dspark", NANO, vocab_size=1024)) as server:
        yield server


@pytest.mark.parametrize("route", PLAIN)
def test_scalars_are_coerced(v4, route):
    v4.say("a" * 9)
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    loose = {limit: 3.0, "top_k": 40.0, "temperature": "0.7", "stream": 0, "model": ""}
    usage = post(v4, route, **PLAIN[route] | loose, logit_bias={"5": "10"})["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 3
    assert refusal(v4, route, stop_token_ids=["5"])["param"] == "stop_token_ids"


def test_fields_that_ask_for_nothing_are_taken(v4):
    v4.say(f"a{END}")
    structure = {"regex": "a", "structural_tag": None, "disable_any_whitespace": False}
    neutral = {"top_a": 0, "mode": "chat", "function_call": "none", "thinking_token_budget": -1}
    reply = post(v4, CHAT, messages=HI, structured_outputs=structure, **neutral)
    assert reply["choices"][0]["message"]["content"] == "a"
    structure["disable_any_whitespace"] = True
    assert "not supported" in refusal(v4, CHAT, structured_outputs=structure)["message"]
    assert "not supported" in refusal(v4, CHAT, top_a=0.5)["message"]
    assert fetch(v4, "/ping")[0] == 200


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"thinking": True}, "<think>"),
        ({"thinking": False, "reasoning": True}, "</think>"),
        ({"thinking": {"budget_tokens": 100}}, "<think>"),
        ({"reasoning": True}, "<think>"),
    ],
)
def test_thinking_may_be_a_boolean_or_a_budget(v4, fields, ending):
    v4.say(END)
    post(v4, CHAT, messages=HI, **fields)
    assert v4.prompt().endswith(f"<｜Assistant｜>{ending}")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_reasoning_can_be_left_out(v4, route, stream):
    v4.say(f"Z</think>Q{END}")
    asked = PLAIN[route] | {"stream": stream, "chat_template_kwargs": {"thinking": True}}
    for included in (True, False):
        reply = json.dumps(post(v4, route, **asked, include_reasoning=included))
        assert ('"Z"' in reply, '"Q"' in reply) == (included, True)


@pytest.mark.parametrize(
    ("role", "content", "shown"),
    [
        ("tool", {"type": "forecast", "t": 1}, '{"type": "forecast", "t": 1}'),
        ("tool", [{"type": "forecast", "t": 1}], '{"type": "forecast", "t": 1}'),
        ("tool", [{"type": "json", "json": {"t": 1}}], '>{"t": 1}<'),
        ("user", [{"type": "tool_result", "content": "rain"}], "rain"),
        (
            "user",
            [{"type": "mcp_tool_result", "content": [{"type": "text", "text": "sun"}]}],
            "sun",
        ),
    ],
)
def test_text_of_an_unknown_kind_reaches_the_prompt(v4, role, content, shown):
    v4.say(END)
    post(v4, CHAT, messages=[*HI, {"role": role, "content": content}])
    assert shown in v4.prompt()


@pytest.mark.parametrize(
    "item",
    [
        {"type": "input_text", "text": "rain"},
        {"type": "input_image", "image_url": "x"},
        {"type": "mcp_call", "output": "rain"},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot"}},
        {"type": "new_kind", "content": "rain"},
    ],
)
def test_an_unknown_item_that_holds_text_or_media_is_refused(v4, item):
    assert item["type"] in refusal(v4, RESPONSES, input=[*HI, item])["message"]


def test_results_follow_calls_that_have_reasoning_between_them(v4):
    v4.say(END)
    a, b = ({"type": "function_call", "call_id": it, "name": "f"} for it in "ab")
    results = [{"type": "function_call_output", "call_id": it, "output": it} for it in "ba"]
    thought = {"type": "reasoning", "summary": [{"text": "Hm."}]}
    post(v4, RESPONSES, input=[*HI, a, thought, b, *results])
    assert "<tool_result>a</tool_result>\n\n<tool_result>b</tool_result>" in v4.prompt()


def test_only_the_line_of_the_billing_header_is_dropped(v4):
    v4.say(END)
    header = "x-anthropic-billing-header: cc=1;\n"
    later = {"role": "system", "content": f"{header}Be brief."}
    post(v4, MESSAGES, system=f"{header}Be kind.", messages=[*HI, later, *HI], max_tokens=9)
    assert [it in v4.prompt() for it in ("Be kind.", "Be brief.", "billing")] == [True, True, False]


@pytest.mark.parametrize("route", PLAIN)
@pytest.mark.parametrize(("regex", "word"), [("5", "5"), ("85", "5"), ("85", "85")])
def test_bad_words_that_leave_a_grammar_no_way_on_are_the_caller_s_fault(v4, route, regex, word):
    v4.say(f"{regex}{END}")
    error = refusal(v4, route, structured_outputs={"regex": regex}, bad_words=[word])
    assert "bad_words ban every token" in error["message"]
