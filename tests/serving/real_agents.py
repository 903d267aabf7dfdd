"""The real Codex CLI and OpenCode, each through a turn with a call. See scripts/check_agents."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.serving.behind_router import start_loopback
from tests.serving.scripted import scripted_llm, scripted_server
from tests.text.released import released_tokenizer

COMMAND, OUTPUT = "echo sum-$((47 + 38))", "sum-85"  # only a shell turns one into the other
ANSWER = "The command has run."
MODEL = "deepseek-v4/dspark"


def reply(prompt):
    """Calls the agent's shell tool, and gives the answer only once the prompt has its output."""
    if "<tool_result>" in prompt:
        return ANSWER if OUTPUT in prompt.rpartition("<tool_result>")[2] else "It failed."
    for tool, arguments in [
        ("exec_command", {"cmd": COMMAND}),
        ("bash", {"command": COMMAND, "description": "Add"}),
    ]:
        if f'{{"name": "{tool}"' in prompt:
            lines = [
                f'<@parameter name="{k}" string="true">{v}</@parameter>'
                for k, v in arguments.items()
            ]
            lines = [
                "\n\n<@tool_calls>",
                f'<@invoke name="{tool}">',
                *lines,
                "</@invoke>",
                "</@tool_calls>",
            ]
            return "\n".join(lines).replace("@", "｜DSML｜")
    return "A title"


def codex(modules, url, home):
    provider = f'model_providers.local={{name="local", base_url="{url}"}}'
    settings = "-c", 'model_provider="local"', "-c", provider, "-c", "model_reasoning_effort=high"
    return [modules / ".bin" / "codex", "exec", "--skip-git-repo-check", *settings, "-m", MODEL]


def opencode(modules, url, home):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url}}
    settings = {"provider": {"local": provider | {"models": {MODEL: {}}}}}
    (home / "opencode.json").write_text(json.dumps(settings))
    return [min(modules.glob("opencode-linux-*/bin/opencode")), "run", "-m", f"local/{MODEL}"]


def main(modules):
    start_loopback()
    tokenizer = released_tokenizer()

    def lines(tokens):
        prompt = tokenizer.decode(tokens)
        thought = "Hm.</think>" * prompt.endswith("<think>")
        return tokenizer.encode(f"{thought}{reply(prompt)}<｜end▁of▁sentence｜>")

    llm = scripted_llm(MODEL, tokenizer, pages=512, vocab_size=129_280)
    llm.engine.runner.lines = lines
    with scripted_server(llm) as server:
        for agent in codex, opencode:
            with tempfile.TemporaryDirectory() as home:
                done = subprocess.run(
                    [*agent(modules, f"{server.url}/v1", Path(home)), "Add 47 and 38."],
                    cwd=home,
                    env={"HOME": home, "PATH": os.environ["PATH"]},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=300,
                )
            if done.returncode or ANSWER not in done.stdout:
                sys.exit(f"{agent.__name__} failed:\n{done.stdout}\n{done.stderr}")
            print(f"{agent.__name__}: called a tool, sent its result, and printed the answer.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
