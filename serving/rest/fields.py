"""Decides what happens to a field that a route does not read.

Most are labels and hints, and are ignored. Those that would change the result are refused.
"""

from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from dsv4_jax.text.chat.unknown import check_spelling, warn_ignored
from serving.errors import ApiError

# Common fields that change no reply. They are never taken for a misspelling.
HINTS = {
    *("cache_control", "metadata", "mode", "models", "prompt_cache_key", "prompt_cache_retention"),
    *("request_id", "safety_identifier", "service_tier", "speed", "store", "user"),
}

_LENGTH = "Use the protocol's own limit on output tokens."
_STATELESS = "Nothing is stored, so send the whole conversation."
_ADVICE = {
    _LENGTH: "max_tokens max_completion_tokens max_output_tokens max_new_tokens "
    "max_tokens_to_sample num_predict thinking_token_budget",
    _STATELESS: "previous_response_id conversation previous_input_messages background",
    "Use structured_outputs.": "guided_json guided_regex guided_choice guided_grammar "
    "structural_tag json_schema regex ebnf grammar",
    "Use tools and tool_choice.": "functions function_call",
    "Give an adapter's name as the model.": "lora_request lora_name lora_path",
    "Start the server with --chat-template.": "chat_template",
    "The model reads and writes only text.": "audio prompt_embeds mm_payload",
    # Each of these belongs to another route.
    "This route spells it otherwise, or lacks it.": "n stop stop_sequences response_format "
    "logprobs top_logprobs prompt_logprobs echo prompt messages system instructions tools "
    "reasoning_effort kv_transfer_params",
    "This server has no such feature.": "use_beam_search best_of length_penalty suffix documents "
    "logprob_token_ids logits_processors repetition_detection truncation_side top_a typical_p "
    "no_repeat_ngram_size ec_transfer_params",
}
UNSUPPORTED = {name: advice for advice, names in _ADVICE.items() for name in names.split()}
NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "truncation_side": "left",
    "function_call": "none",
    "thinking_token_budget": -1,
}


def check_supported(name: str, value: Any) -> None:
    """Refuses a field that is known to change the result, unless its value asks for nothing."""
    if name in UNSUPPORTED and value and value != NEUTRAL.get(name):
        message = f"{name}: This field is not supported. {UNSUPPORTED[name]}"
        raise ApiError(HTTPStatus.BAD_REQUEST, message, name)


def screen(name: str, known: Collection[str]) -> None:
    """Ignores a field that is not among the `known`, unless it is a misspelling of one."""
    try:
        if name not in HINTS and name not in UNSUPPORTED:
            check_spelling("field", name, known)
    except ValueError as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, str(error), name) from error
    warn_ignored("field", name)
