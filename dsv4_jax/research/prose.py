"""Holds the generated tasks' words and a small grammar of plain prose. All is model-written."""

import re
from collections.abc import Iterable
from random import Random


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# The keys and values of the recall task. The grammar below uses none of them.
ANIMALS = _words("""
    ant ape bat bear bee boar calf cat clam cod colt cow crab crane crow deer dog dove duck eel elk
    emu finch fox frog goat goose gull hare hawk hen heron horse lamb lark lion lynx mole moose moth
    mouse mule newt otter owl ox pig pony ram rat raven robin seal shark sheep snail snake stork
    swan tiger toad trout wolf wren
""")
ACTIONS = _words("""
    bakes barks begs bows builds chats claps climbs cooks counts cries dances digs dives draws
    dreams drinks drums eats fishes flies floats frowns grins hides hops howls hums hunts jokes
    jumps kicks knits laughs limps naps nods paints plays reads rests rides roars rolls rows runs
    sails sews shouts sighs sings sits skates sleeps smiles snores spins swims talks waits walks
    waves winks writes
""")
WEATHER_QUESTIONS = (
    "What is the weather in {}?",
    "What's the weather in {}?",
    "What is the weather like in {} today?",
    "How is the weather in {}?",
    "Tell me the weather in {}.",
)

_PARTS = {
    "person": _words("baker child cook farmer miller painter sailor smith teacher weaver"),
    "quality": _words("bright cold dark green heavy little plain quiet red small warm white"),
    "thing": _words("basket bell boat book box cart coat cup key lamp letter map rope stone"),
    "place": _words("barn bridge field garden gate harbour hill market mill river road tower"),
    "did": _words("bought carried dropped found kept left lost made mended sold took wanted"),
    "went": _words("came hurried returned rode wandered went"),
    "near": _words("behind beside by near past under"),
    "time": _words("dawn dusk midnight night noon"),
    "weather": _words("fog frost rain snow wind"),
}
_SENTENCES = (
    "The {person} {did} a {quality} {thing} {near} the {place}.",
    "At {time} the {person} {went} to the {place}.",
    "A {quality} {thing} lay {near} the {place}.",
    "The {place} was {quality}, and the {weather} did not stop until {time}.",
    "When the {weather} came, the {person} {did} the {thing}.",
    "Nobody knew why the {person} {went} to the {quality} {place}.",
    "There was {weather} on the {place} at {time}.",
    "Then the {person} {did} the {thing} and {went} home.",
    "It was {time}.",
)


def length(sentences: Iterable[str]) -> int:
    """Counts the words and punctuation marks."""
    return sum(len(each.split()) + each.count(",") + 1 for each in sentences)


def sentences(rng: Random, least_length: int) -> list[str]:
    """Returns random sentences whose total `length` is at least `least_length`."""
    written = []
    while least_length > 0:
        template = rng.choice(_SENTENCES)
        written.append(re.sub(r"\{(\w+)\}", lambda part: rng.choice(_PARTS[part[1]]), template))
        least_length -= length(written[-1:])
    return written


def invented_name(rng: Random) -> str:
    """Returns a name of two to four syllables, for a place that does not exist."""
    syllables = (
        rng.choice("bcdfghjklmnprstvwz") + rng.choice("aeiou") + rng.choice(("", "", *"lnrs"))
        for _ in range(rng.randint(2, 4))
    )
    return "".join(syllables).capitalize()
