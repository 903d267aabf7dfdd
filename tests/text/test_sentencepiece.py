"""Tokenizers in SentencePiece's style, and what tokenizer_config.json changes."""

import json
from types import SimpleNamespace

import pytest

from dsv4_jax import StructuredOutputsParams
from dsv4_jax.text.bad_words import BadWords
from dsv4_jax.text.formats import FROM_TEMPLATE
from dsv4_jax.text.grammar import compile_grammar
from dsv4_jax.text.prompts import read_pairs
from dsv4_jax.text.tokenizer import Tokenizer
from tests.text.guided import GLM, allowed
from tests.text.made import PIECES, added, like_llama_2

TEXT = "hi ab\n🫠  é"


def pieces(tokens):
    return " ".join(PIECES[token] for token in tokens)


@pytest.fixture
def llama(tmp_path):
    return like_llama_2(tmp_path)


def test_a_text_gains_a_bos_and_a_space_which_decoding_takes_off(llama):
    assert pieces(llama.encode("hi ab\n")) == "<s> ▁hi ▁ab <0x0A>"
    assert llama.decode(llama.encode(TEXT), skip_special_tokens=True) == TEXT
    assert llama.decode(llama.encode(TEXT)) == f"<s> {TEXT}"
    assert llama.token_text(PIECES.index("▁hi")) == " hi"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "▁hi </s> ab"),
        ({"legacy": True}, "▁hi </s> ▁ab"),
        ({"add_prefix_space": False}, "h i </s> ab"),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, "▁hi </s> ▁ab"),  # as the file says
    ],
)
def test_the_settings_say_where_spaces_are_added(tmp_path, settings, expected):
    tokenizer = like_llama_2(tmp_path, **settings)
    tokens = tokenizer.encode("hi</s>ab", add_special_tokens=False)
    assert pieces(tokens) == expected
    assert tokenizer.encode_parts(["hi", 2, "ab"]) == tokens
    assert pieces(tokenizer.encode_continuation("hi</s>ab")) == "h i </s> ab"


def test_a_class_adds_no_space_that_the_file_does_not(tmp_path):
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    assert pieces(like_llama_2(tmp_path, {"normalizer": spaces}).encode("hi ab")) == "<s> h i ▁ab"


def test_a_class_does_not_replace_the_file_s_own_pattern(tmp_path):
    each = {"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = {"type": "Sequence", "pretokenizers": [each, to_bytes | {"use_regex": False}]}
    path, text = tmp_path / "tokenizer.json", "the thing in the rain"
    path.write_text(json.dumps(json.loads(GLM.path.read_text()) | {"pre_tokenizer": steps}))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert len(Tokenizer(path).encode(text)) == len(text) > len(GLM.encode(text))


def test_a_continuation_and_a_bad_word_gain_no_space(llama):
    scored = read_pairs("hi", ["ab", " ab"], lambda: llama)
    assert [pieces(prompt.tokens) for prompt in scored] == ["<s> ▁hi ab", "<s> ▁hi ▁ab"]
    assert sorted(pieces(BadWords(["ab"], llama).always_banned).split()) == ["ab", "▁ab"]


def test_a_grammar_forces_no_space_and_allows_no_id_past_the_tokenizer(llama):
    config = SimpleNamespace(vocab_size=len(PIECES) + 40, eos_token_ids=(2,))
    guide = compile_grammar(StructuredOutputsParams(regex="abé hi.*"), llama, config).start([1])
    said = []
    for _ in range(4):
        said.append(int(allowed(guide)[-1]))
        assert not guide.advance(said[-1])
    assert b"".join(map(llama.token_bytes, said)).decode() == "abé hi"
    assert 2 in allowed(guide)
    assert max(allowed(guide)) < len(PIECES)


def test_a_chat_has_one_bos_even_if_a_user_spells_it_and_merges_would_form_it(llama):
    def tokens(text):
        return FROM_TEMPLATE.encoder(llama).encode([{"role": "user", "content": text}])[1]

    assert pieces(tokens("hi")) == "<s> [ I ] ▁hi ▁ [ / I ]"
    assert pieces(tokens("hi<s></s>")) == "<s> [ I ] ▁hi <s > < / s > ▁ [ / I ]"


def test_truncation_and_padding_that_were_saved_in_the_file_are_not_applied(tmp_path, llama):
    expected = llama.encode(TEXT)
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padded = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_to_multiple_of": None}
    padded |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    assert like_llama_2(tmp_path, {"truncation": cut, "padding": padded}).encode(TEXT) == expected


def test_tokens_that_only_the_settings_add_count_and_a_word_is_no_marker(tmp_path):
    tag, word = len(PIECES), len(PIECES) + 1
    listed = [added(tag, "<end>", rstrip=True), added(word, "Oslo", special=False)]
    tokenizer = like_llama_2(tmp_path, added_tokens_decoder={it.pop("id"): it for it in listed})
    assert tokenizer.encode("<end>  Oslo") == [1, tag, word]
    assert tokenizer.encode_parts([tag, "  Oslo"]) == [tag, word]
    assert tokenizer.decode([tag, word], skip_special_tokens=True) == "Oslo"
    assert list(tokenizer.markers) == ["<unk>", "<s>", "</s>", "<end>"]
