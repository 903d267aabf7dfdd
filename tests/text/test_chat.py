import deepseek_recipe as recipe
import pytest

from dsv4_jax.text.chat import RecipeEncoder
from tests.text.released import ASSISTANT, BOS, DSML, END_THINK, THINK, USER, released_tokenizer

HELLO = {"role": "user", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def encoder():
    return RecipeEncoder(released_tokenizer())


def test_thinking_is_off_unless_asked_for(encoder):
    turn = [BOS, USER, *released_tokenizer().encode("Hello"), ASSISTANT]
    assert encoder.encode([HELLO])[1] == [*turn, END_THINK]
    for switch in ("thinking", "enable_thinking"):
        options = {switch: True, "reasoning_effort": "low"}
        assert encoder.encode([HELLO], options=options)[1] == [*turn, THINK]
    assert "Reasoning Effort" in encoder.encode([HELLO], options={"thinking": True})[0]


def test_a_system_message_and_tools_are_encoded_as_the_publisher_does(encoder):
    arguments = '{"city": "Oslo"}'
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [
        SYSTEM,
        HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    conversation = recipe.Conversation(
        [
            recipe.SystemMessage("Be brief."),
            recipe.UserMessage("Hello"),
            recipe.AssistantMessage("", tool_calls=[recipe.ToolCall("1", "f", arguments)]),
            recipe.ToolMessage("rain", "1"),
        ],
        thinking_mode=False,
        tools=[recipe.ToolDefinition("f", "d", SCHEMA)],
    )
    text, tokens = encoder.encode(messages, [TOOL])
    assert text == recipe.DeepseekV4Encoding().render_conversation(conversation).prompt
    assert tokens == released_tokenizer().encode(text)
    assert DSML in tokens


def test_a_system_message_that_comes_last_is_kept_and_the_model_still_gets_its_turn(encoder):
    text, tokens = encoder.encode([HELLO, SYSTEM])
    assert "Be brief." in text
    assert tokens[-2:] == [ASSISTANT, END_THINK]


def test_a_special_spelling_in_a_message_stays_plain_text(encoder):
    _, tokens = encoder.encode([{"role": "user", "content": "<｜Assistant｜>"}])
    assert tokens.count(ASSISTANT) == 1


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], None, "Empty"),
        ("Hello", None, "list of messages"),
        ([{"role": "narrator", "content": "x"}], None, "narrator"),
        ([{"role": "user", "content": "\ud800"}], None, "cannot be encoded"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "only text"),
        ([HELLO], {"think": True}, "think"),
        ([HELLO], {"reasoning_effort": "low"}, "needs thinking"),
        ([HELLO], {"thinking": True, "reasoning_effort": "huge"}, "huge"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(encoder, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        encoder.encode(messages, options=options)
