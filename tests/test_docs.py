"""The examples in the README and the docs: commands parse, and what needs only nano runs."""

import ast
import asyncio
import contextlib
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import dsv4_jax
from dsv4_jax.config.settings import Settings
from scripts.soak.process import ServerProcess
from serving.cli import build_parser, main
from tests.serving.callers import ONE_BUCKET

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# These pages' programs need only nano. The others name released models, or folders and servers.
RUNNABLE = ["README.md", "api.md", "evaluation.md", "functional.md", "research.md"]
RUNNABLE += ["speculation.md", "structured-output.md"]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(text):
    """The arguments of each `dsv4` or `scripts/run` in a block."""
    lines = text.replace("\\\n", "").replace(" && ", "\n")
    found = re.findall(r"^(?:\$ )?(?:dsv4|scripts/run) (.*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def run_program(text, names):
    program = compile(text, "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(program, names)):
        asyncio.run(result)


COMMANDS = [
    x for page in PAGES for text in blocks(page, "", "sh", "console") for x in commands(text)
]
SESSIONS = sorted({text for page in PAGES for text in blocks(page, "console")})


@pytest.mark.parametrize("arguments", COMMANDS, ids=lambda arguments: " ".join(arguments[:2]))
def test_a_command_has_the_flags_that_it_is_shown_with(arguments):
    assert callable(build_parser().parse_args(arguments).run)


def test_every_engine_is_given_settings_that_exist():
    programs = [ast.parse(text) for page in PAGES for text in blocks(page, "python")]
    calls = [node for program in programs for node in ast.walk(program) if type(node) is ast.Call]
    engines = [call for call in calls if ast.unparse(call.func) in ("LLM", "AsyncLLM")]
    assert len(engines) > 10
    for call in engines:
        settings = [keyword for keyword in call.keywords if keyword.arg != "devices"]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in settings}
        Settings(model=ast.literal_eval(call.args[0]), **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    "session",
    [text for text in SESSIONS if commands(text)[0][0] in ("generate", "plan")],
    ids=lambda text: commands(text)[0][0],
)
def test_a_command_prints_what_is_shown(session, capsys):
    with pytest.raises(SystemExit) if "does not fit" in session else contextlib.nullcontext():
        main(commands(session)[0])
    shown = re.sub(r"^\$ .*\n", "", session.replace("\\\n", ""), flags=re.MULTILINE)
    out, err = capsys.readouterr()
    is_from_hub = "HuggingFaceTB/" in session  # whose client shows its progress on standard error
    assert (out if is_from_hub else out + err).split() == shown.split()


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE)
def test_a_page_s_programs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs, names = blocks(page, "python"), {"LLM": dsv4_jax.LLM, "AsyncLLM": dsv4_jax.AsyncLLM}
    assert programs
    for text in programs:
        run_program(text, names)


@pytest.mark.exhaustive(reason="each compiles a gradient of nano, which CI does in a notebook")
@pytest.mark.parametrize(("page", "saved"), [("rl.md", "step-1"), ("lora.md", "adapters/mine")])
def test_a_page_s_training_programs_run(page, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"tokens": np.arange(5, 21), "advantages": np.ones(15), "prompts": ["What is 1 + 2?"]}
    for text in blocks(page, "python"):
        if "train(" in text:
            run_program(text, names)
    assert [*(tmp_path / saved).glob("*.safetensors")]
    assert names["train"]._cache_size() == 1


@pytest.mark.slow
def test_the_clients_of_the_serving_guide_get_answers(capsys):
    with ServerProcess("nano", *ONE_BUCKET) as server:
        for text in blocks("serving.md", "python"):
            text = text.replace("http://127.0.0.1:8000", server.url)
            run_program(text.replace("127.0.0.1:50051", server.target), {})
    assert "#### 85" in capsys.readouterr().out
