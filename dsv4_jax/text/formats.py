"""How each family of models writes a chat."""

from typing import NamedTuple

from dsv4_jax.text.chat import RECIPE_MODEL, V41_RECIPE_MODEL, RecipeEncoder
from dsv4_jax.text.template import ChatTemplate
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.tool_grammar import KEY, Dsml, GlmTags, Markup

ChatEncoder = RecipeEncoder | ChatTemplate


class ChatFormat(NamedTuple):
    recipe_model: str | None  # without one, the checkpoint's template writes the prompt
    markup: Markup  # of tool calls

    def encoder(self, tokenizer: Tokenizer) -> ChatEncoder:
        if self.recipe_model:
            return RecipeEncoder(tokenizer, self.recipe_model)
        return ChatTemplate(tokenizer, self.markup.tokens)


CHAT_FORMATS = {
    "deepseek_v4": ChatFormat(RECIPE_MODEL, Dsml("tool_calls")),
    "deepseek_v41": ChatFormat(V41_RECIPE_MODEL, Dsml(" calls", " invoke", " parameter")),
    "deepseek_v32": ChatFormat(None, Dsml("function_calls")),
    "glm_moe_dsa": ChatFormat(None, GlmTags()),
}


def guess_format(tokenizer: Tokenizer) -> ChatFormat:
    """For a model that is known only by its tokenizer, from a token that its family alone has."""
    signs = {
        KEY: "glm_moe_dsa",
        "<｜System｜>": "deepseek_v41",
        "<｜latest_reminder｜>": "deepseek_v4",
    }
    found = (family for sign, family in signs.items() if tokenizer.token_id(sign) is not None)
    return CHAT_FORMATS[next(found, "deepseek_v32")]
