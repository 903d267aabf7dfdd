"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from aiohttp import web

from serving.rest import answers, bodies, chat_completions
from serving.rest.logprobs import Speller
from serving.service import Service


class Text(chat_completions.Chat):
    """A prompt, or else a conversation."""

    prompt: str | None = None
    messages: bodies.Objects = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Tokens(bodies.Body):
    tokens: bodies.TokenIds


async def tokenize(service: Service, request: web.Request) -> web.Response:
    return await bodies.prepared(service, request, _tokenize)


async def detokenize(service: Service, request: web.Request) -> web.Response:
    body = await bodies.prepared(service, request, Tokens.parse)
    return answers.whole({"prompt": await service.detokenize(body.tokens)})


async def tokenizer_info(service: Service, request: web.Request) -> web.Response:
    """With this, lm-eval needs no tokenizer of its own."""
    tokenizer, config = service.llm.get_tokenizer(), service.config
    ids = {"bos_token": config.bos_token_id, "eos_token": next(iter(config.eos_token_ids), None)}
    return answers.whole(
        {name: tokenizer.decode([it]) for name, it in ids.items() if it is not None}
    )


def _tokenize(service: Service, data: bytes) -> web.Response:
    body = Text.parse(service, data)
    if len(body.given("prompt", "messages")) != 1:
        raise ValueError("Give either prompt or messages.")
    if body.prompt is None:
        tokens = service.chat_tokens(body.conversation())
    else:
        tokens = service.llm.get_tokenizer().encode(body.prompt, body.add_special_tokens)
    answer = {"count": len(tokens), "max_model_len": service.llm.max_model_len, "tokens": tokens}
    if body.return_token_strs:
        answer["token_strs"] = list(map(Speller(service.tokenizer, as_ids=False).name, tokens))
    return answers.whole(answer)
