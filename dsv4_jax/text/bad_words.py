"""Turns `bad_words` into token bans. As in vLLM, only a word's last token is banned."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.workers import check_cancelled


class BadWords:
    """Holds each word in the tokenizer's spelling, both with and without a space before it."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer) -> None:
        last_tokens = defaultdict(set)
        for word in words:
            check_cancelled()
            for text in (word.lstrip(), " " + word.lstrip()):
                *start, last = tokenizer.encode_continuation(text)
                last_tokens[tuple(start)].add(last)
        self.always_banned = last_tokens.pop((), set())  # the words of one token
        # " word" is often a space and then a token that is banned anyway.
        remaining = {start: last - self.always_banned for start, last in last_tokens.items()}
        self._banned_after = {start: last for start, last in remaining.items() if last}
        self._lengths = set(map(len, self._banned_after))

    @property
    def depends_on_output(self) -> bool:
        return bool(self._banned_after)

    def banned_after(self, output: Sequence[int]) -> set[int]:
        """Returns the tokens that would complete a word which `output` has begun."""
        starts = (tuple(output[-length:]) for length in self._lengths)
        return {token for start in starts for token in self._banned_after.get(start, ())}
