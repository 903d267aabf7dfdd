"""Serves POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from aiohttp import web

from serving import limits
from serving.rest import answers, bodies, chat_completions, encoding
from serving.rest.logprobs import TokenNamer
from serving.service import Service


class Text(chat_completions.Chat):
    """Holds the body of /tokenize, which is a prompt or else a conversation."""

    prompt: str | None = None
    messages: bodies.Objects = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Tokens(bodies.Body):
    most_values = limits.DETOKENIZE_TOKENS + limits.KEYS

    tokens: bodies.TokenIds


async def tokenize(service: Service, request: web.Request) -> web.StreamResponse:
    return await answers.whole(request, await bodies.prepared(service, request, _tokenize))


async def detokenize(service: Service, request: web.Request) -> web.StreamResponse:
    return await answers.whole(request, await bodies.prepared(service, request, _detokenize))


async def tokenizer_info(service: Service, request: web.Request) -> web.Response:
    """Returns the BOS and EOS tokens, so that lm-eval needs no tokenizer of its own."""
    tokenizer, config = service.llm.get_tokenizer(), service.config
    ids = {"bos_token": config.bos_token_id, "eos_token": next(iter(config.eos_token_ids), None)}
    texts = {name: tokenizer.token_text(token) for name, token in ids.items() if token is not None}
    # The tokenizer's settings come first. Qwen's say that it has no BOS, though its config has one.
    for name in ids.keys() & tokenizer.settings.keys():
        texts[name] = tokenizer.named_tokens.get(name, "")
    return answers.small({name: text for name, text in texts.items() if text})


def _tokenize(service: Service, data: bytes) -> encoding.Pieces:
    body = Text.parse(service, data)
    if len(body.given("prompt", "messages")) != 1:
        raise ValueError("Give either prompt or messages.")
    if body.prompt is None:
        tokens = service.chat_tokens(body.conversation())
    else:
        tokens = service.llm.get_tokenizer().encode(body.prompt, body.add_special_tokens)
    answer: bodies.Json = {"count": len(tokens), "max_model_len": service.llm.max_model_len}
    if body.return_token_strs:
        limits.check_at_most("The number of token_strs", len(tokens), limits.DETOKENIZE_TOKENS)
        names = map(TokenNamer(service.tokenizer, as_ids=False).name, tokens)
        answer["token_strs"] = encoding.Array(names)
    return encoding.encode(answer | {"tokens": encoding.Array(tokens)})


def _detokenize(service: Service, data: bytes) -> encoding.Pieces:
    text = service.detokenize(Tokens.parse(service, data).tokens)
    return encoding.encode({"prompt": encoding.Text(text)})
