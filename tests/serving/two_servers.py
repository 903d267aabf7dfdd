"""Puts the `smg` router before a prefill and a decode server, and prints what comes through it.

Like `behind_router.py`, this runs only where there is no way out.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.checkpoint.opening import NANO_FOLDER
from dsv4_jax.config.settings import Settings
from dsv4_jax.tiers import Tier, Tiers
from scripts.soak.process import ServerProcess, wait_until
from tests.serving.behind_router import FLAGS, PARSERS, PORT, is_ready, start_loopback
from tests.serving.callers import ONE_BUCKET, fetch
from tests.serving.scripted import scripted_llm, scripted_server

SAID = "The otter sings."
PATIENT = "--worker-wedge-secs 120"  # or a prefill of over 3 s would be given up on


@contextmanager
def scripted(folder, role):
    """A server that says `SAID`, and keeps its pages in `folder`."""
    llm = scripted_llm(NANO_FOLDER, find_tokenizer(None, NANO_FOLDER))
    config = role and {"kv_role": role}
    llm.settings = Settings(kv_tiers=[f"dir:{folder}"], kv_transfer_config=config)
    llm.engine.tiers = Tiers([Tier.open(f"dir:{folder}")], llm.engine.runner)
    llm.engine.forget()
    with scripted_server(llm) as server:
        server.say(SAID)
        yield server


def real(folder, role):
    """A server of nano: on two context shards if it prefills, and otherwise on one device."""
    shards = f"--decode-context-parallel-size={1 + (role == 'kv_producer')}"
    roles = f"--kv-tiers=dir:{folder}", f"--kv-transfer-config.kv_role={role}"
    return ServerProcess(*ONE_BUCKET, shards, *roles)


def handoffs(server):
    """The outcomes that the server has counted."""
    lines = fetch(server, "/metrics")[1].splitlines()
    counted = (line.split('outcome="')[1].split('"} ') for line in lines if 'outcome="' in line)
    return {outcome: int(float(count)) for outcome, count in counted if float(count)}


def ask(protocol):
    """A whole reply and a streamed one, each to a new prompt of over two pages."""
    import openai  # not in the `test` extra, with which other tests import this module

    chat = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="none").chat.completions

    def create(**options):
        text = f"{protocol} {options}. " + "The otter sings. " * 80 + "What is 47 + 38?"
        options |= {"temperature": 0, "max_tokens": 4}
        switch = {"chat_template_kwargs": {"thinking": False}}
        messages = [{"role": "user", "content": text}]
        return chat.create(model="nano", messages=messages, extra_body=switch, **options)

    whole = create()
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(stream=True))
    assert whole.usage.prompt_tokens > 256
    return [whole.choices[0].message.content, streamed]


def main(router, kind):
    start_loopback()
    start, printed = {"scripted": scripted, "real": real}[kind], {}
    with ExitStack() as stack:
        folder, home = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        servers = [stack.enter_context(start(folder, f"kv_{x}")) for x in ("producer", "consumer")]
        for protocol in ("grpc", "http"):
            urls = [it.url if protocol == "http" else f"grpc://{it.target}" for it in servers]
            workers = f"--pd-disaggregation --prefill {urls[0]} --decode {urls[1]}"
            command = [router, "launch", *f"{FLAGS} {PARSERS} {PATIENT} {workers}".split()]
            alone = os.environ | {"HOME": home}
            with subprocess.Popen(command, stdout=sys.stderr, env=alone) as process:
                try:
                    wait_until(lambda: is_ready(servers[0]))
                    printed[protocol] = ask(protocol)
                finally:
                    process.kill()
        print(json.dumps(printed | {"handoffs": [*map(handoffs, servers)]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
