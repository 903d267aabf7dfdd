"""Every form of record is read as it was meant, or refused by the name of its key."""

import csv
import gzip
import json

import numpy as np
import pytest

from dsv4_jax.research.evaluation.exam import Exam
from dsv4_jax.research.evaluation.problems import read_problems
from dsv4_jax.research.records import files
from dsv4_jax.research.records.chats import Chat
from dsv4_jax.research.samples import Sample, read_samples
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.research.tasks import WEATHER_TOOL, Problem
from tests.research.toys import TOKENIZER

VOCABULARY = Vocabulary(TOKENIZER)
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Add\n2, 3"}
REPLY = {"role": "assistant", "content": "5"}
SHARED = [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "5"}]
ALPACA = {"instruction": "Add", "input": "2, 3", "output": "5"}
CHATS = [
    {"messages": [USER, REPLY]},
    {"messages": [USER | {"name": None}, REPLY | {"content": [{"type": "text", "text": "5"}]}]},
    {"prompt": [USER], "completion": [REPLY]},
    {"prompt": [USER], "completion": "5"},
    {"prompt": USER["content"], "messages": [USER, REPLY]},
    {"conversations": SHARED},
    {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [USER, REPLY]}},
    ALPACA,
    ALPACA | {"text": "### Instruction:\nAdd\n### Input:\n2, 3\n### Response:\n5"},
    {"instruction": USER["content"], "input": "", "output": "5"},
    {"instruction": "Add", "context": "2, 3", "response": "5"},
]


def read(prompts):
    return read_samples(prompts, VOCABULARY)


def chat(*messages, tools=None, **options):
    context = VOCABULARY.render_chat(Chat(messages, tools, options))
    return Sample(tuple(context), tuple(TOKENIZER.encode("5")))


def saved(folder, record):
    """The record as JSON Lines and as CSV."""
    (lines := folder / "a.jsonl").write_text(json.dumps(record))
    row = record.get("body", record)
    with (table := folder / "a.csv").open("w", newline="") as stream:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
        csv.writer(stream).writerows([row, cells])
    return lines, table


@pytest.mark.parametrize("record", CHATS)
def test_every_form_of_chat_gives_the_same_ids_and_the_same_problem(tmp_path, record):
    for given in ([record], *saved(tmp_path, record)):
        assert read(given) == [chat(USER)]
        ((_, problem, _, more),) = read_problems(given)
        assert (problem, more) == (Problem(USER["content"], "5", "5"), None)


@pytest.mark.parametrize("record", [{"messages": [USER, REPLY]}, {"conversations": SHARED}, ALPACA])
def test_the_keys_beside_a_chat_reach_its_prompt(tmp_path, record):
    for beside, expected in [
        ({"tools": [WEATHER_TOOL]}, chat(USER, tools=[WEATHER_TOOL])),
        ({"tools": json.dumps([WEATHER_TOOL])}, chat(USER, tools=[WEATHER_TOOL])),
        ({"system": "Be brief."}, chat(SYSTEM, USER)),
        ({"history": [[USER["content"], "5"]]}, chat(USER, REPLY, USER)),
        ({"chat_template_kwargs": {"thinking": True}}, chat(USER, thinking=True)),
        ({"thinking": {"type": "enabled"}}, chat(USER, thinking=True)),
    ]:
        for file in saved(tmp_path, record | beside):
            assert read(file) == [expected] != [chat(USER)]


def test_a_bare_list_of_messages_is_one_prompt(tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps([USER, REPLY]))
    assert read(file) == read([USER, REPLY]) == read([[USER, REPLY]]) == [chat(USER)]


@pytest.mark.parametrize(
    ("beside", "context", "scored"),
    [
        ({"attention_mask": [1, 1, 1, 1]}, (5,), (6, 7, 8)),
        ({"attention_mask": [0, 1, 1, 0], "position_ids": [1, 0, 1, 1]}, (6,), (7,)),
        ({"labels": [-100, -100, 7, -100]}, (5, 6), (7,)),
        ({"labels": [5, 6, 7, 8], "attention_mask": [0, 1, 1, 0]}, (6,), (7,)),
        ({"completion_mask": [0, 0, 1, 1], "prompt": "a", "completion": "b"}, (5, 6), (7, 8)),
        ({"attention_mask": [0, 0, 1, 1], "completion_ids": [9]}, (7, 8), (9,)),
    ],
)
def test_masks_and_labels_say_what_is_scored(tmp_path, beside, context, scored):
    record = {"input_ids": [5, 6, 7, 8]} | beside
    arrays = {key: np.array(x) if isinstance(x, list) else x for key, x in record.items()}
    for given in ([arrays], *saved(tmp_path, record)):
        assert read(given) == [Sample(context, scored)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "attention_mask must mark one"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1]}, "attention_mask must be a list"),
        ({"input_ids": [5, 6, 7], "loss_mask": [0, 0.5, 1]}, "loss_mask must hold only"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "labels must repeat"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "position_ids must count"),
        ({"input_ids": [5, 6], "prompt": "a", "completion": "b"}, "whether input_ids include"),
        ({"input_ids": [5, 6], "system": "a"}, "system needs"),
        ({"prompt": "a b", "attention_mask": [1, 0]}, "attention_mask needs input_ids"),
        ({"prompt": "a b", "labels": [-100, 5]}, "labels needs input_ids"),
        ({"prompt": "a b", "tools": [WEATHER_TOOL]}, "tools needs"),
        ({"prompt": "a b", "chosen": "c", "rejected": "d"}, "chosen would change"),
        ({"prompt": "a b", "target": "c"}, "To score target, rename it"),
        ({"messages": [USER], "images": ["a.png"]}, "images would change"),
        ({"messages": [USER], "tool_choice": "none"}, "tool_choice would change"),
        ({"messages": [USER, REPLY | {"reasoning": "Hm."}]}, "this one has reasoning"),
        ({"messages": [USER, REPLY | {"weight": 0}]}, "its weight is 0"),
        ({"prompt": [USER], "completion": [REPLY, USER, REPLY]}, "must hold one"),
        ({"conversations": [{"from": "observation", "value": "a"}]}, "from 'observation'"),
        ({"url": "/v1/embeddings", "body": {"input": "a b"}}, "not /v1/embeddings"),
        (ALPACA | {"text": "Something else"}, "both instruction and text"),
        (ALPACA | {"history": 3}, "history must be a list of pairs"),
        ({"prompt": "a b", "Prompt": "c d"}, "prompt twice"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(record, message):
    with pytest.raises(ValueError, match=f"prompt 0: .*{message}"):
        read([record])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"one two,1\nthree four,2", "has no header"),
        ("a.csv", b"prompt,id\na b,1\nc, d,2", "line 3: this row has 3 cells"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd e', "line 4: this row has 1 cells"),
        ("a.tsv", b'prompt\tid\n"a" b\t1', "line 2: a cell that opens with a quote"),
        ("a.csv", b"prompt\n[{'role': 'user', 'content': 'a'}]", "line 2: prompt must hold JSON"),
        ("a.csv", b"```\nprompt\na b\n```", "Markdown code fence"),
        ("a.csv", b"prompt,id", "holds no records"),
        ("a.jsonl", b'{"prompt": "a b", "prompt": "c d"}', "line 1: This record has prompt twice"),
        ("a.parquet", b"PAR1", ".parquet files are not read"),
        ("a.jsonl.gz", gzip.compress(b'"a b"')[:-4], "is a damaged gzip file"),
        ("a.txt.gz", gzip.compress(b"a" * (2**20 + 1)), "unzips to more than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, monkeypatch, name, data, message):
    monkeypatch.setattr(files, "MOST_UNZIPPED_BYTES", 2**20)
    (file := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(file)


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("a.txt", "Text, images and sound\nb c", ["Text, images and sound", "b c"]),
        ("a.csv", 'prompt\nb, c\n"d,\n""e"""', ["b, c", 'd,\n"e"']),
        ("a.csv", f"prompt,id\n{'b' * 200_000},1", ["b" * 200_000]),
    ],
    ids=["prose", "one column", "a long cell"],
)
def test_text_stays_whole(tmp_path, name, text, texts):
    (file := tmp_path / name).write_text(text)
    values = [record.value for record in files.read_records(file)]
    assert [x if isinstance(x, str) else x["prompt"] for x in values] == texts


@pytest.mark.parametrize(
    "record",
    [
        {"problem": "Add 2, 3", "solution": "It is \\boxed{5}.", "answer": 5},
        {"Question": "Add 2, 3", "Answer": "5", "response": "An old reply"},
        {"input": "Add 2, 3", "target": "5"},
        {"prompt": [{"role": "user", "content": "Add 2, 3"}], "ground_truth": "5"},
    ],
)
def test_a_problem_may_have_other_keys(tmp_path, record):
    for file in saved(tmp_path, record):
        assert read_problems(file)[0].problem == Problem("Add 2, 3", "5", "5")


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"context": "A passage."}, "both question and context"),
        ({"choices": ["4", "5"]}, "choices would change"),
        ({"max_tokens": 9}, "max_tokens cannot be set"),
        ({"solution": "It is \\boxed{5}."}, "does not end in '#### result'"),
    ],
)
def test_a_problem_that_would_be_marked_wrongly_is_refused(beside, message):
    with pytest.raises(ValueError, match=message):
        read_problems([{"question": "Add 2, 3", "solution": "5"} | beside])


def test_a_spreadsheet_s_numbers_are_read_by_value_or_refused(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text('question,answer\na,1.200E+03\nb,"1,200"\nc,1.200\nd,-3')
    assert [x.problem.answer for x in read_problems(file)] == ["1200", "1,200", "1.200", "-3"]
    for cell in ("2,5", "1.200", "1,200", "1.234,5", "1\xa0200", "(3)", "3-", "#DIV/0!", "NaN"):
        file.write_text(f"question;answer\na;{cell}", "utf-8")
        with pytest.raises(ValueError, match=r"line 2: the answer .* is not a plain number"):
            read_problems(file)
    file.write_text("question,answer\na,1\nTotal,1")
    with pytest.raises(ValueError, match=r"line 3: .* row of totals"):
        read_problems(file)


def test_a_problem_s_system_message_and_tools_are_sent():
    record = {"messages": [SYSTEM, USER, REPLY], "tools": [WEATHER_TOOL]}
    exam = Exam.of([record], [{"question": "a", "answer": "5"}], 1, 1, chat=False, thinking=False)
    asked = chat(SYSTEM, USER | {"content": "a"}, REPLY, USER, tools=[WEATHER_TOOL])
    assert exam.prompts(VOCABULARY) == [list(asked.context)]
