"""Lists the keys of a record, or columns of a table, that have a meaning. Any other is metadata."""

ID_KEYS = "prompt_token_ids", "input_ids", "token_ids", "prompt_ids"
CHAT_KEYS = "messages", "conversations", "conversation"
PROMPT_KEYS = "context", "prompt", "text", "input", "instruction", *CHAT_KEYS
REPLY_ID_KEYS = "completion_token_ids", "completion_ids", "response_ids", "output_ids"
REPLY_KEYS = "continuation", "completion", "response", "output"
# Problems add these. Of several answers, the first is the result, and the others are workings.
QUESTION_KEYS = "question", "problem", "query"
ANSWER_KEYS = "answer", "final_answer", "ground_truth", "target", "solution"

# Beside ids, these say which of them are scored.
SCORED_MASK_KEYS = "completion_mask", "assistant_masks", "assistant_mask", "loss_mask"
MASK_KEYS = "attention_mask", *SCORED_MASK_KEYS
# Beside a conversation, these add to it or change how it is written.
TEMPLATE_KEYS = "thinking", "enable_thinking", "reasoning_effort"
CHAT_OPTION_KEYS = "system", "history", "tools", "chat_template_kwargs", *TEMPLATE_KEYS

# These would change what is scored, and are refused unless they have the value given here.
UNSUPPORTED: dict[str, object] = {
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "add_generation_prompt": True,
    "continue_final_message": False,
    **dict.fromkeys(("chosen", "rejected", "completions", "responses", "choices", "options")),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos", "multi_modal_data")),
    **dict.fromkeys(("chat_template", "documents", "functions", "passage", "prefix", "suffix")),
    **dict.fromkeys(("system_prompt", "instructions", "reasoning", "reasoning_content")),
    **dict.fromkeys(("system_message", "system_instruction", "chat_history")),
    **dict.fromkeys(("add_special_tokens", "truncate_prompt_tokens", "prompt_embeds")),
    **dict.fromkeys(("seq_lengths", "segment_ids", "response_mask", "lora_request")),
}

# A table's header names at least one of these.
MAIN_KEYS = frozenset(
    ID_KEYS + PROMPT_KEYS + REPLY_ID_KEYS + REPLY_KEYS + QUESTION_KEYS + ANSWER_KEYS
)


def plain_key(key: object) -> str:
    """Spells a key as this module does, so that " Input IDs" is input_ids."""
    return "_".join(str(key).casefold().replace("-", " ").split())
