"""Puts the `smg` router before a server, and prints the answers that come through it.

The router's binary names a public STUN server, so this runs only where there is no way out.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys

from dsv4_jax.research.tasks import WEATHER_TOOL
from scripts.soak.process import ServerProcess, wait_until
from tests.serving.callers import ONE_BUCKET, SUM, WEATHER

SET_INTERFACE_FLAGS, UP = 0x8914, 1
PORT = 30000
FLAGS = f"--host 127.0.0.1 --port {PORT} --prometheus-host 127.0.0.1"
PARSERS = "--reasoning-parser deepseek_v4 --tool-call-parser deepseek_v4"


def is_ready(server):
    try:
        return server.opener.open(f"http://127.0.0.1:{PORT}/readiness").status == 200
    except OSError:
        return False


def ask(server):
    import openai  # not in the `test` extra, with which other tests import this module

    chat = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="none").chat.completions

    def create(messages, thinking=False, **options):
        switch = {"chat_template_kwargs": {"thinking": thinking}}
        return chat.create(
            model="nano", messages=messages, temperature=0, extra_body=switch, **options
        )

    thought = create(SUM, thinking=True, reasoning_effort="low").choices[0].message
    pieces = [chunk.choices[0].delta.content or "" for chunk in create(SUM, stream=True)]
    (call,) = create(WEATHER, tools=[WEATHER_TOOL]).choices[0].message.tool_calls
    return {
        "reasoned": [thought.reasoning_content, thought.content],
        "streamed": "".join(pieces),
        "called": [call.function.name, json.loads(call.function.arguments)],
    }


def start_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This needs a network namespace that has only the loopback interface.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def main(router):
    start_loopback()
    with ServerProcess(*ONE_BUCKET) as server:
        flags = f"{FLAGS} {PARSERS} --worker-urls grpc://{server.target}".split()
        with subprocess.Popen([router, "launch", *flags], stdout=sys.stderr) as process:
            try:
                wait_until(lambda: is_ready(server))
                print(json.dumps(ask(server)))
            finally:
                process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
