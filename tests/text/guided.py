"""Chat prompts, their replies, and ways through a grammar, with no model."""

import functools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import dsv4_jax
from dsv4_jax.families.registry import release_format
from dsv4_jax.text.chat.messages import read_conversation
from dsv4_jax.text.chat.replies import as_message
from dsv4_jax.text.grammar import compile_grammar
from dsv4_jax.text.tokenizer import Tokenizer

NANO = Tokenizer(Path(dsv4_jax.__file__).with_name("nano") / "tokenizer.json")
GOLDENS = Path(__file__).parents[1] / "goldens"
GLM = Tokenizer(GOLDENS / "glm" / "tokenizer.json")
EOS, GLM_STOPS = 1, (492, 499, 501)


def _config(tokenizer):
    size = {NANO: 1024, GLM: 512}.get(tokenizer, 129_280)
    return SimpleNamespace(vocab_size=size, eos_token_ids=GLM_STOPS if tokenizer is GLM else (EOS,))


def guide_for(structure, prompt=(0,), tokenizer=NANO):
    return compile_grammar(structure, tokenizer, _config(tokenizer)).start(prompt)


def allowed(guide):
    return np.flatnonzero(np.unpackbits(guide.mask.view(np.uint8), bitorder="little"))


def accepts(structure, text, tokenizer=NANO, prompt=(0,)):
    """`text` may be a list of pieces, each to be encoded alone."""
    guide, pieces = guide_for(structure, prompt, tokenizer), [text] if type(text) is str else text
    tokens = [token for piece in pieces for token in tokenizer.encode(piece)]
    for token in [*tokens, _config(tokenizer).eos_token_ids[-1]]:
        if token not in allowed(guide) or guide.advance(token):
            return False
    return True


def wander(structure, seed, favouring='"]}', tokenizer=NANO):
    """A random text that the grammar allows. It leans to characters and markers that end things."""
    rng, config, tokens = np.random.default_rng(seed), _config(tokenizer), []
    guide, weights = guide_for(structure, tokenizer=tokenizer), np.ones(config.vocab_size)
    weights[
        [*tokenizer.markers.values(), *(tokenizer.encode(letter)[0] for letter in favouring)]
    ] = 1000
    while not set(config.eos_token_ids).intersection(tokens[-1:]):
        choices = allowed(guide)
        tokens.append(int(rng.choice(choices, p=weights[choices] / weights[choices].sum())))
        assert not guide.advance(tokens[-1])
    return tokenizer.decode(tokens[:-1])


@functools.cache
def encoder_for(tokenizer, family=None):
    default = "glm_moe_dsa" if tokenizer is GLM else "deepseek_v4"
    return release_format(family or default, {"dspark_block_size": 5}).encoder(tokenizer)


def prompt_with(tools, tool_choice=None, *, tokenizer=NANO, family=None, **fields):
    conversation = read_conversation(
        [{"role": "user", "content": "Hi"}], tools, tool_choice, **fields
    )
    return encoder_for(tokenizer, family).prepare(conversation)


def parsed(prompt, pieces, reason="stop"):
    """The thought, the text, and each call's name and arguments."""
    parser, endings = prompt.parser(), [None] * (len(pieces) - 1) + [reason]
    message = as_message(
        [it for each in zip(pieces, endings, strict=True) for it in parser.push(*each)]
    )
    calls = [tuple(each["function"].values()) for each in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"], calls
