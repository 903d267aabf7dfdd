"""On the way out of a command, work is saved, nothing is exposed, and no wait is endless."""

import gc
import io
import json
import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from dsv4_jax import research
from dsv4_jax.bench import results
from dsv4_jax.checkpoint.converted import packed_params
from dsv4_jax.config.saving import write_lines
from dsv4_jax.tiers.daemons import DaemonExecutor
from serving.cli import main
from serving.cli.signals import unwinding_on_termination
from tests.research.toys import serving

ROOT = Path(__file__).parents[2]
SCORES, MARKS = (str(ROOT / f"tests/research/version1/{x}.jsonl") for x in ("scores", "eval"))
TINY = str(ROOT / "tests/checkpoint/version1/source")


class ClosedPipe(io.StringIO):
    def write(self, text):
        raise BrokenPipeError

    def fileno(self):
        return self.descriptor


def python(program, *arguments):
    """Starts it with the signals' usual handling, which a background job would not hand down."""
    usual = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    usual += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    return subprocess.Popen([sys.executable, "-c", usual + program, *arguments], cwd=ROOT)


def status_of(process):
    try:
        return process.wait(120)
    finally:
        process.kill()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["eval", "--model", MARKS, "-o"], "95 - 64"),
        (["compare", SCORES, SCORES, "--report"], "ott"),
    ],
)
def test_results_are_saved_though_nothing_can_be_printed(tmp_path, monkeypatch, command, expected):
    with open(os.devnull) as spare:
        monkeypatch.setattr(sys, "stdout", pipe := ClosedPipe())
        pipe.descriptor = spare.fileno()
        assert main([*command, str(tmp_path / "out")]) == 141
    assert expected in (tmp_path / "out").read_text()


@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o400])
def test_a_file_keeps_its_mode_even_while_it_is_replaced(tmp_path, wanted):
    (file := tmp_path / "out").write_text("old")
    file.chmod(wanted)
    os.utime(file, (0, 0))
    write_lines(file, ({mode(x) for x in tmp_path.iterdir()} for _ in range(1)), overwrite=True)
    assert (file.read_text(), mode(file)) == (f"{ {wanted} }\n", wanted)
    assert file.stat().st_mtime > 0
    results.save([results.Result("a", 1, "s")], file)
    assert (json.loads(file.read_text())["cases"][0]["name"], mode(file)) == ("a", wanted)


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    research.Evaluation.load(MARKS).save(tmp_path / "new")
    assert mode(tmp_path / "new") == mode(tmp_path / "usual")


def test_a_private_folder_stays_private_when_a_model_is_converted_into_it(tmp_path):
    (folder := tmp_path / "private").mkdir(0o700)
    assert main(["convert", str(folder), "--model", TINY]) == 0
    assert mode(folder) == 0o700


SIGNALLED = """
import os, sys
from serving.cli import main
def hook(event, arguments):
    if event == "os.rename" and ".partial" in str(arguments[0]) and not sent:
        sent.append(os.kill(os.getpid(), int(sys.argv[1])))
sent = []
sys.addaudithook(hook)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    ("number", "command"),
    [
        (signal.SIGTERM, ["eval", "--model", MARKS, "-o"]),
        (signal.SIGHUP, ["eval", "--model", MARKS, "-o"]),
        pytest.param(signal.SIGTERM, ["convert", "--model", TINY], marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_no_partial_file(tmp_path, number, command):
    process = python(SIGNALLED, str(number.value), *command, tmp_path / "out")
    assert (status_of(process), list(tmp_path.iterdir())) == (128 + number, [])


def test_an_interrupted_conversion_lets_orbax_finish_before_it_cleans_up(tmp_path, monkeypatch):
    interrupted, saved = threading.Event(), []

    def interrupt(_):
        interrupted.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(
        packed_params, "_save_placeholders", lambda *_: saved.append(interrupted.wait(9))
    )
    monkeypatch.setattr("concurrent.futures.Future.result", interrupt)
    with pytest.raises(KeyboardInterrupt):
        packed_params.TreeWriter(tmp_path, {})
    assert saved == [True]


@pytest.mark.parametrize("command", ["score", "generate"])
def test_a_closed_standard_input_is_an_empty_one(monkeypatch, command):
    monkeypatch.setattr(sys, "stdin", None)
    assert main([command, "-"]) == 2


def test_a_hangup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with unwinding_on_termination():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_ctrl_c_does_not_wait_for_a_server_that_hangs(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text("[5, 6]")
    asked, released = threading.Event(), threading.Event()
    with serving(lambda *_: asked.set() or released.wait()) as url:
        program = "import sys; from serving.cli import main; sys.exit(main())"
        process = python(program, "score", file, "--model", url)
        try:
            assert asked.wait(120)
            process.send_signal(signal.SIGINT)
            assert status_of(process) == 130
        finally:
            released.set()


HUNG_TIER = """
import sys, threading, time
from dsv4_jax.tiers import tier
tier.TIMEOUT_SECONDS, tier.EXIT_SECONDS = 0.01, 2
hung, slow = (tier.Tier.open(f"dir:{sys.argv[1]}/{name}") for name in ("hung", "slow"))
hung.store.put = hung.store.contains = lambda _: threading.Event().wait()
for each in hung, slow:
    each.put(lambda: time.sleep(0.2) or {"ab": b"page"}, 1, 4)
assert hung.contains(["ab"], [True]) == [False]
"""


def test_the_exit_waits_for_a_slow_tier_and_gives_up_on_a_hung_one(tmp_path):
    assert status_of(python(HUNG_TIER, tmp_path)) == 0
    assert (tmp_path / "slow" / "ab.dsv4").read_bytes() == b"page"


def test_an_executor_s_thread_ends_with_it():
    executor = DaemonExecutor(1, "test")
    thread = executor.submit(lambda _: threading.current_thread(), executor).result()
    del executor
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
