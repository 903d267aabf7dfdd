"""Lists the arguments of `vllm serve` and `vllm.LLM`, from an unpacked wheel, without importing it.

    python scripts/list_vllm_arguments.py SITE_PACKAGES/vllm > tests/config/vllm_arguments.txt

A line has a name, how many values it takes (0, 1 or +), and any short form.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCES = "engine/arg_utils.py", "entrypoints/common/cli_args.py", "entrypoints/llm.py"


def annotations(tree: ast.AST, classes: str) -> Iterator[tuple[str, str]]:
    """Yields the name and type of each field and constructor keyword of the matching classes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and re.fullmatch(classes, node.name):
            for member in node.body:
                if isinstance(member, ast.AnnAssign):
                    yield ast.unparse(member.target), ast.unparse(member.annotation)
                elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
                    yield from ((x.arg, ast.unparse(x.annotation)) for x in member.args.kwonlyargs)


def arity(annotation: str) -> str:
    if re.fullmatch(r"bool( \| None)?", annotation):
        return "0"
    return "+" if re.search(r"\b(list|set)\[", annotation) else "1"


def arguments(package: Path) -> dict[str, str]:
    tree = ast.parse("\n".join((package / source).read_text() for source in SOURCES))
    types = dict(annotations(tree, r"(Async)?EngineArgs"))
    found = {
        name: arity(annotation)
        for name, annotation in annotations(tree, r"(Base)?FrontendArgs|LLM")
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
            flags = [x.value for x in node.args if isinstance(x, ast.Constant)]
            short = [flag for flag in flags if re.match(r"-\w", flag)]
            names = [flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")]
            for name in names:
                switch = "store_true" in ast.unparse(node)
                found[name] = " ".join(["0" if switch else arity(types.get(name, "")), *short])
    return found


if __name__ == "__main__":
    for name, form in sorted(arguments(Path(sys.argv[1])).items()):
        print(name, form)
