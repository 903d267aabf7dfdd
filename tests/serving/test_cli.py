import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from dsv4_jax import LLM
from serving.cli import build_parser, flags, main, talk
from tests.research.toys import TOKENIZER

ROOT = Path(__file__).parents[2]
QUESTION = "What is 47 + 38?"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def conversations(monkeypatch):
    """Each conversation that a command renders."""
    seen, render = [], LLM.render_chat

    def recording(llm, messages, **keywords):
        seen.append(messages)
        return render(llm, messages, **keywords)

    monkeypatch.setattr(LLM, "render_chat", recording)
    return seen


def start(*arguments, **keywords):
    command = [sys.executable, "-m", "serving.cli", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, **pipes, **keywords)


def test_generate_prints_the_working_and_the_answer(capsys):
    assert main(["generate", QUESTION]) == 0
    *working, last = capsys.readouterr().out.splitlines()
    assert working
    assert last == "#### 85"


def test_generate_reads_standard_input_and_takes_sampling_flags(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(QUESTION))
    assert main(["generate", "-", "--stop", "never", "--stop", "# 85"]) == 0
    assert capsys.readouterr().out.endswith("\n###\n")


def test_generate_stops_at_an_end_token_of_the_generation_config(capsys, tmp_path):
    assert main(["generate", QUESTION, "--max-tokens=1"]) == 0
    (first,) = TOKENIZER.encode(capsys.readouterr().out.removesuffix("\n"))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": first}))
    assert main(["generate", QUESTION, f"--generation-config={tmp_path}"]) == 0
    assert capsys.readouterr().out == "\n"


@pytest.mark.parametrize("command", [["generate", "x"], ["chat"]])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", (0, 0.5, None)),
        ("--temperature=2 --top-p=0.9 --max-tokens=3", (2, 0.9, 3)),
        ("--override-generation-config.temperature=0.6", (0.6, 0.5, None)),
        ("--override-generation-config.max_new_tokens=9", (0, 0.5, 9)),
    ],
)
def test_flags_go_over_the_model_s_defaults_for_sampling(monkeypatch, command, given, expected):
    llm = Mock(default_sampling={"temperature": 0.6, "top_p": 0.5, "max_tokens": 9})
    monkeypatch.setattr("dsv4_jax.LLM", Mock(return_value=llm))
    monkeypatch.setattr(talk, "_print_reply", printing := Mock())
    monkeypatch.setattr(sys, "stdin", io.StringIO("x"))
    assert main([*command, *given.split()]) == 0
    params = printing.call_args.args[-1]
    assert (params.temperature, params.top_p, params.max_tokens) == expected


def test_score_prints_what_the_python_api_gives_and_compare_reads_it(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"context": "The otter", "continuation": " sings."}')
    assert main(["score", "prompts.jsonl"]) == 0
    Path("scores.jsonl").write_text(printed := capsys.readouterr().out)
    (score,) = LLM("nano").score("The otter", " sings.", use_tqdm=False)
    assert json.loads(printed)["logprobs"] == score.logprobs.tolist()
    assert main(["compare", "scores.jsonl", "nano"]) == 0
    assert "Identical" in capsys.readouterr().out
    assert " sings</span>" in Path("compare.html").read_text()


def test_score_names_the_line_of_a_prompt_that_the_model_refuses(capsys, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text("[5, 6]\n\n[5, 1024]\n")
    assert main(["score", str(prompts)]) == 2
    assert "line 3, in nano: The prompt holds the token id 1024" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["sums --num-fewshot=1", "sums --thinking --num-fewshot=0"])
def test_eval_marks_nano_s_sums(capsys, flags):
    assert main(["eval", *flags.split(), "--limit=2", "--min-accuracy=1"]) == 0
    assert capsys.readouterr().out.count("2 of 2") == 2


def test_raw_text_is_continued_as_it_is(capsys, conversations):
    turn = f"<｜begin▁of▁sentence｜><｜User｜>{QUESTION}<｜Assistant｜></think>"
    assert main(["generate", "--raw", turn]) == 0
    assert capsys.readouterr().out.endswith("#### 85\n")
    assert not conversations


@pytest.mark.slow
def test_chat_remembers_earlier_turns(capsys, monkeypatch, conversations):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{QUESTION}\n\nWhat is 20 + 13?\n"))
    assert main(["chat"]) == 0
    printed = capsys.readouterr().out
    assert [message["role"] for message in conversations[1]] == ["user", "assistant", "user"]
    assert printed.startswith(conversations[1][1]["content"])
    assert "#### 85\n" in printed
    assert printed.endswith("#### 33\n")


def test_a_refused_turn_is_forgotten_and_the_chat_goes_on(capsys, monkeypatch, conversations):
    monkeypatch.setattr(sys, "stdin", Terminal(f"{'7' * 9000}\n{QUESTION}\n"))
    assert main(["chat"]) == 0
    printed = capsys.readouterr()
    assert "exceed max_model_len" in printed.err
    assert printed.out.endswith("#### 85\n")
    assert len(conversations[1]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        (["x", "--model", "./nowhere"], "nowhere"),
        (["x", "--top-p", "2"], "top_p"),
        (["x", "--ffn-parallel-size=2"], "ffn_parallel_size"),
        (["x", "--raw", "--thinking"], "chat form"),
        (["x", "--max-model-len", "2"], "exceed max_model_len, 2"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(capsys, arguments, cause):
    assert main(["generate", *arguments]) == 2
    printed = capsys.readouterr()
    assert printed.err.splitlines()[-1].startswith("dsv4: error: ")
    assert cause in printed.err
    assert not printed.out


def test_a_reply_streams_and_ctrl_c_ends_it_quietly():
    # A shell's background job ignores SIGINT, and would hand that down.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("generate", QUESTION, "--ignore-eos")
    signal.signal(signal.SIGINT, inherited)
    with process:
        first = process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert first
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_programs_are_kept_in_the_user_s_cache_folder_by_default(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    with start("chat", "--verbose", stdin=subprocess.DEVNULL, env=environment) as process:
        _, log = process.communicate()
    assert process.returncode == 0
    assert b"max_model_len=8192" in log
    assert any((tmp_path / "dsv4-jax").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("command", "asked"), [(["generate", "-"], ["é\n\n上\n"]), (["chat"], ["é", "上"])]
)
def test_standard_input_from_windows_reads_as_clean_text(monkeypatch, encoding, command, asked):
    """In UTF-16, one byte of 上 is a newline."""
    monkeypatch.setattr("dsv4_jax.LLM", llm := Mock(return_value=Mock(default_sampling={})))
    monkeypatch.setattr(talk, "_print_reply", lambda *_: "")
    data = io.BytesIO("é\r\n\r\n上\r\n".encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data, "cp1252", newline="\n"))
    assert main(command) == 0
    assert [call.args[0][-1]["content"] for call in llm().render_chat.call_args_list] == asked


def test_commands_and_sources_take_vllm_s_spellings():
    args = build_parser().parse_args(["score", "-", "-tp", "1", "--max_model_len", "512"])
    (source,) = flags.sources_from(args, "nano,dtype=bfloat16")
    assert (source.settings.max_model_len, source.settings.dtype) == (512, "auto")


def test_help_does_not_wait_for_jax():
    script = "import sys, serving.cli as cli; cli.build_parser(); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
