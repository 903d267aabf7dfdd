"""Small tokenizers and templates in the styles of Llama 2 and Qwen3."""

import json
import shutil

from dsv4_jax.text.tokenizer import Tokenizer
from tests.text.guided import GLM

# It lays out thoughts and calls as Qwen3's does, with the role tokens of GLM's small tokenizer.
QWEN_TEMPLATE = r"""
{%- if tools %}<|system|>{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == "tool" %}<|user|><tool_response>{{ m.content }}</tool_response>
  {%- else %}{{ "<|" + m.role + "|>" }}
    {%- if m.role == "assistant" and (m.reasoning_content or loop.last) %}
      {{- "<think>\n" + m.reasoning_content | default("") + "\n</think>\n\n" }}
    {%- endif %}{{ m.content }}
    {%- for call in m.tool_calls %}
      {{- "\n" if m.content or not loop.first }}
      {{- "<tool_call>\n" + call.function | tojson + "\n</tool_call>" }}
    {%- endfor %}
  {%- endif %}<|endoftext|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>
  {{- "<think>\n\n</think>\n\n" if enable_thinking is false }}
{%- endif %}"""
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content | trim + '</s>' }}"
    "{% endfor %}"
)
LETTERS, MERGES = "▁abehilno[]/I<>s", ["▁ h", "▁h i", "▁ a", "▁a b", "a b", "< s", "<s >"]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS]
PIECES += [piece for merge in MERGES if (piece := merge.replace(" ", "")) not in PIECES]


def like_qwen(folder, template=QWEN_TEMPLATE, **settings):
    settings["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder / shutil.copy(GLM.path, folder))


def added(number, content, **flags):
    unset = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": True, **unset, **flags}


def like_llama_2(folder, changes=None, **settings):
    """SentencePiece's BPE with byte fallback, converted as transformers 4 did it."""
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    decoders = [
        spaces | {"pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    description = {
        "version": "1.0",
        "added_tokens": [added(*each) for each in enumerate(PIECES[:3])],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces],
        },
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {piece: number for number, piece in enumerate(PIECES)},
            "merges": MERGES,
        },
    }
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": PLAIN_TEMPLATE}
    settings = {"tokenizer_class": "LlamaTokenizer", **named, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(description | (changes or {})))
    return Tokenizer(folder / "tokenizer.json")
