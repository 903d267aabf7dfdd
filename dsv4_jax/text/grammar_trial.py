"""Compiles one grammar in a child process, which is killed if it takes too much time or memory.

A thread can be neither bounded nor stopped inside `llguidance`, so `grammar.py` compiles only what
has passed here. This file imports nothing of the package, so that it starts at once.

Its arguments are those of `main`. It reads the constraint from standard input, and writes the
grammar in the form that `LLMatcher` takes, or else why there is none.
"""

import json
import os
import resource
import sys

REFUSED = 3  # the exit status for a constraint that is not valid


def translate(kind: str, source: str, layout: str) -> str:
    """Returns a constraint as a grammar for `LLMatcher`. `layout` sets JSON's whitespace."""
    from llguidance import LLMatcher, grammar_from

    if kind == "json":
        return LLMatcher.grammar_from_json_schema(source, defaults=json.loads(layout))
    return grammar_from("regex" if kind == "regex" else "grammar", source)


def main(seconds: str, memory: str, kind: str, layout: str) -> int:
    """Compiles the constraint on standard input within the limits, and returns the exit status."""
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(seconds), int(seconds)))
    if sys.platform == "linux":  # no other system enforces it
        resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
    try:
        grammar = translate(kind, sys.stdin.buffer.read().decode(), layout)
    except MemoryError:
        os.abort()  # as `llguidance` does
    except Exception as error:  # its GBNF parser raises nothing narrower
        sys.stdout.buffer.write(str(error).encode())
        return REFUSED
    LLMatcher.validate_grammar(grammar)  # only its cost matters: a verdict needs the vocabulary
    sys.stdout.buffer.write(grammar.encode())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
