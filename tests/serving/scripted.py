"""A whole server around a device that says what it is told to, so that nothing is compiled."""

import asyncio
import json
import threading
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from dsv4_jax import LLM
from dsv4_jax.config.settings import Settings
from dsv4_jax.engine.core import Engine
from dsv4_jax.families.registry import parse_config, release_format
from dsv4_jax.runtime.device import ChunkResult
from dsv4_jax.tiers import Tiers
from serving.options import Options
from serving.server import Ports
from serving.service import Service
from tests.engine.simulated import Mesh, capacity
from tests.text.guided import GOLDENS


class Actor(Mesh):
    """Answers with `lines`, or with what that function makes of the prompt. Keeps the last one."""

    def launch(self, batch):
        results = []
        for chunk in batch.chunks[0]:
            self.prompt = chunk.sequence.tokens[: chunk.sequence.prompt_length]
            tokens = []
            if chunk.samples:
                lines = self.lines(self.prompt) if callable(self.lines) else self.lines
                at = chunk.start + len(chunk.tokens) - len(self.prompt)
                tokens = [lines[min(at, len(lines) - 1)]]
            results.append(ChunkResult(chunk, tokens, [], [None] * len(tokens)))
        return self.launched(batch, results)

    def sample_held(self, launched):
        return launched


def scripted_llm(
    golden, tokenizer, *, pages=32, template=None, sampling=None, form=None, **changes
):
    values = json.loads((GOLDENS / golden / "config.json").read_text())
    sizes = capacity(pages=pages)
    actor = Actor(sizes, 128)
    actor.config = parse_config(values | changes)
    return LLM.from_engine(
        Engine(actor, sizes, Tiers([], actor), tokenizer, 0),
        Settings(model=golden, chat_template=template),
        form or release_format(actor.config.family, values | changes),
        sampling or {},
    )


@contextmanager
def scripted_server(llm, **options):
    options, actor = Options(port=0, grpc_port=0, **options), llm.engine.runner
    with patch("serving.service.warm_up"):
        service = Service(llm, options)

    def say(text):
        actor.lines = llm.get_tokenizer().encode(text)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    ports = run(Ports.take(options))
    with patch("sys.setswitchinterval"):
        run((serving := ports.serving(service)).__aenter__())
    try:
        yield SimpleNamespace(
            url=ports.http.url,
            target=ports.grpc.address,
            opener=urllib.request.build_opener(urllib.request.ProxyHandler({})),
            service=service,
            say=say,
            prompt_ids=lambda: actor.prompt,
            prompt=lambda: llm.get_tokenizer().decode(actor.prompt),
        )
    finally:
        run(serving.__aexit__(None, None, None))
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
