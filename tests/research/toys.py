"""Sources whose every value is known: a model of bigrams, and a server that wraps it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.checkpoint.opening import NANO_FOLDER
from dsv4_jax.research.sources.arrays import score_of

TOKENIZER = find_tokenizer(None, NANO_FOLDER)
LOGITS = np.random.default_rng(0).normal(0, 3, (1024, 1024)).astype(np.float32)


class Bigrams:
    """`edit(logits, tokens, batch size)` may change a prompt's logits [T - 1, V] in place."""

    def __init__(self, edit=lambda *_: None):
        self.edit, self.batches = edit, []

    def score(self, contexts, continuations, *, top_logprobs):
        self.batches.append(len(contexts))
        scores = []
        for context, continuation in zip(contexts, continuations, strict=True):
            tokens = [*context, *continuation]
            logits = LOGITS[tokens[:-1]]
            self.edit(logits, tokens, len(contexts))
            scores.append(score_of(logits[len(context) - 1 :], continuation, top_logprobs))
        return scores


def completion(body, spell):
    """An echoed prompt and one new token, with each token named by `spell`."""
    tokens = [*body["prompt"], 0]
    (score,) = Bigrams().score([tokens[:1]], [tokens[1:]], top_logprobs=body["logprobs"])
    rows = zip(score.top_token_ids.tolist(), score.top_logprobs.tolist(), strict=True)
    logprobs = {
        "tokens": [*map(spell, tokens)],
        "token_logprobs": [None, *score.logprobs.tolist()],
        "top_logprobs": [
            None,
            *(dict(zip(map(spell, ids), top, strict=True)) for ids, top in rows),
        ],
    }
    usage = {"prompt_tokens": len(tokens) - 1, "completion_tokens": 1}
    return {"choices": [{"text": "", "logprobs": logprobs}], "usage": usage}


@contextlib.contextmanager
def serving(answer, models=("toy",), **card):
    """`answer(body, headers)` gives a reply, or a status and a reply. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name, **card} for name in models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = answer(body, self.headers) if self.path == "/v1/completions" else (404, {})
            self.send(*reply if isinstance(reply, tuple) else (200, reply))

        def send(self, status, reply):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
