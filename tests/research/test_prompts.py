"""Prompts as people save them give the same ids, and a bad record is named by its line."""

import gzip
import io
import json
import sys
from unittest.mock import Mock

import pytest

from dsv4_jax import LLM
from dsv4_jax.research.records.chats import Chat
from dsv4_jax.research.samples import read_samples
from dsv4_jax.research.sources.names import as_source
from dsv4_jax.research.sources.vocabulary import Vocabulary
from serving.cli import main
from tests.research.toys import TOKENIZER

TEXTS = ["The otter sings.", "[1] café\u2028 {x}"]
IDS = [TOKENIZER.encode(text) for text in TEXTS]
OBJECTS = [{"id": index, "prompt": text} for index, text in enumerate(TEXTS)]


def lines(values, between="\n"):
    return between.join(json.dumps(value, ensure_ascii=False) for value in values) + "\n"


def read(prompts):
    return read_samples(prompts, Vocabulary(TOKENIZER))


FILES = [
    ("a.txt", "\n".join(TEXTS)),
    ("a", "\n\n \t\n".join(["", *TEXTS, ""])),
    ("a.json", json.dumps(TEXTS)),
    ("a.JSON", json.dumps(OBJECTS, indent=2)),
    ("a.json", json.dumps(IDS, indent=1)),
    ("a.json", json.dumps({"prompts": TEXTS}, indent=2)),
    ("a.json", lines(OBJECTS)),
    ("a.jsonl", lines(TEXTS, "\n\n")),
    ("a.jsonl", lines(IDS)),
    ("a.jsonl", lines(OBJECTS, "\n\ufeff")),
    ("a.jsonl", lines({"prompt": "ids win", "prompt_token_ids": ids} for ids in IDS)),
    ("a.jsonl", lines({"text": text, "completion": None} for text in TEXTS)),
    ("a.txt", lines(OBJECTS)),
    ("a.json", json.dumps({"version": 1, "data": OBJECTS})),
    ("a.jsonl", lines({"Prompt ": text, "tools": [], "score": float("nan")} for text in TEXTS)),
    ("a.jsonl", lines({"url": "/v1/completions", "body": each} for each in OBJECTS)),
    ("a.csv", "id,prompt\n0,{}\n1,{}".format(*TEXTS)),
    ("a.csv", 'Exported today\n\nID;Prompt;\n0;"{}";\n;;\nID;Prompt;\n1;{};\n'.format(*TEXTS)),
    ("a.csv", 'id, prompt\n0, "{}"\n1, {}'.format(*TEXTS)),
    ("a.CSV", "text\n{}\n{}".format(*TEXTS)),
    ("a.csv", 'input_ids,note\n"{}",a\n"{}",b'.format(*IDS)),
    ("a", "Exported today\nprompt\tid\n{}\t0\n{}\t1\n".format(*TEXTS)),
    ("a.csv", "instruction,prompt\n,{}\n,{}".format(*TEXTS)),
    ("a.tsv", "prompt\tid\n{}\t0\n{}\t1\n".format(*TEXTS)),
    ("a.txt", "prompt\tid\n{}\t0\n{}\t1\n".format(*TEXTS)),
]


@pytest.mark.parametrize(("name", "text"), FILES)
def test_every_form_gives_the_same_ids(tmp_path, name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for newline in ("\n", "\r\n", "\r"):
            (file := tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
            assert [[*each.context, *each.continuation] for each in read(file)] == IDS
    (zipped := tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert read(zipped) == read(file)


def test_standard_input_and_prose_that_opens_with_a_bracket(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXTS[1].encode())))
    (sample,) = read("-")
    assert ("".join(sample.pieces), sample.where) == (TEXTS[1], "standard input, line 1")


def test_prose_above_a_line_that_may_be_a_header_is_not_dropped(tmp_path):
    (file := tmp_path / "a.txt").write_text("The otter sings.\nText\tis a word\nThe heron\twaits.")
    with pytest.raises(ValueError, match="may be text, or a table"):
        read(file)


def test_extra_body_counts_and_a_body_with_no_prompt_is_metadata():
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    options = {"chat_template_kwargs": {"thinking": True}}
    assert (
        read([{"body": chat | {"extra_body": options}}]) == read([chat | options]) != read([chat])
    )
    assert read([chat | {"url": "http://127.0.0.1/page", "body": {"bytes": 9}}]) == read([chat])


def test_other_spellings_of_a_mask_or_a_system_message_are_not_passed_over():
    (sample,) = read([{"input_ids": [5, 6, 7], "assistant_mask": [0, 0, 1]}])
    assert (sample.context, sample.continuation) == ((5, 6), (7,))
    with pytest.raises(ValueError, match="system_message would change"):
        read([{"prompt": "The otter", "system_message": "Be brief."}])


def test_a_lone_list_of_ids_is_one_prompt(tmp_path):
    (file := tmp_path / "a.json").write_text("[5, 6, 7]")
    assert read(file) == read([5, 6, 7]) == read([{"context": [5], "continuation": [6, 7]}])


def test_only_a_continuation_or_a_last_reply_is_scored():
    question, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}
    pair, chat = read([{"prompt": "Hello", "completion": "Hi."}, {"messages": [question, reply]}])
    assert pair.continuation == chat.continuation == tuple(TOKENIZER.encode("Hi."))
    assert TOKENIZER.decode(chat.context).endswith("<｜User｜>Hello<｜Assistant｜></think>")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'"one two"\r\n\r\n{"prompt": "a b"\r\n"c d"', "line 3: this record is not valid JSON"),
        (b'[\n"one two",\n{"title": "a"}\n]', r"line 3: A record needs one of .*\['title'\]"),
        (b'[\n"one two"\n"three four"]', "line 1: .*Expecting ',' delimiter: line 3"),
        (b'"one two"\n"caf\xe9"', "is not Unicode text. Save it as UTF-8"),
        (b"[5, 6]\n[5, 6.5]", "line 2: The prompt holds 6.5"),
        (b"[5, 6]\n[5, -1]", "line 2: The prompt holds -1"),
        (b"[5, 6]\n[true, false]", "line 2: The prompt holds True"),
        (b'["a b", "c d"]\n["e f"]', "line 1: The prompt holds 'a b'"),
        (b'"one two"\nnull', "line 2: A record needs"),
        (b'"one two"\n7', "line 2: The prompt must be text or a list"),
        (b'"one two"\n""', "line 2: A prompt needs two tokens"),
        (b'{"prompt": "a b", "text": "c d"}', "line 1: This record has both prompt and text"),
        (b'{"context": "a", "continuation": ""}', "line 1: The continuation is empty"),
        (b'{"context": "", "continuation": "a"}', "line 1: The context is empty"),
        (b'\n{"messages": "hello"}', "line 2: "),
        (b'"a \\ud800"', "line 1: The prompt is not valid Unicode"),
        (b"[" * 100_000, "line 1: this record is nested too deeply"),
        (b"\xef\xbb\xbf \r\n", "holds no records"),
        (b"[]", "line 1: A prompt needs two tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(tmp_path, text, message):
    (file := tmp_path / "prompts.jsonl").write_bytes(text)
    with pytest.raises(ValueError, match=rf"prompts\.jsonl,? {message}"):
        read(file)


def test_the_command_refuses_before_it_works_and_overwrites_nothing(tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text("one two")
    for flags, message in [
        ([str(tmp_path / "absent.txt")], "cannot be read"),
        ([str(file), "-o", str(file)], "exists"),
        ([str(file), "-o", str(tmp_path / "absent" / "out.jsonl")], "folder is missing"),
        ([str(file), "--prompts-format=json"], "line 1: this record is not valid JSON"),
        ([str(file), "--model=nano,dtpye=float32"], "no option dtpye"),
        ([str(file), "--model=functional:nano", "--dtype=float32"], "--dtype is for a model"),
        ([str(file), f"--model={file}"], "a model or a server is needed"),
    ]:
        assert main(["score", *flags]) == 2
        assert message in capsys.readouterr().err
    assert ([*tmp_path.iterdir()], file.read_text()) == ([file], "one two")


def test_a_chat_is_written_with_the_model_s_chat_template():
    template = "{{ messages[0].content }}!"
    chat = [{"role": "user", "content": "The otter"}]
    for source in as_source("nano", {"chat_template": template}), LLM(chat_template=template):
        for tokenizer in None, TOKENIZER.path:
            tokens = Vocabulary.of([as_source(source)], tokenizer).render_chat(Chat(chat))
            assert TOKENIZER.decode(tokens) == "The otter!"


def test_a_tokenizer_that_is_named_as_the_model_comes_from_its_revision(monkeypatch):
    download = Mock(return_value=TOKENIZER.path.parent)
    monkeypatch.setattr("dsv4_jax.checkpoint.hub.download", download)
    source = as_source("some/model", {"revision": "v2", "tokenizer": "some/model"})
    assert Vocabulary.of([source], "some/model").local.path == TOKENIZER.path
    assert [call.args[2:] for call in download.call_args_list] == [("v2",)]
