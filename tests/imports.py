#!/usr/bin/env python3
"""Fails if modules import each other, directly or around a longer circle. Takes the Rust and Python files to check.

Two modules are compared where their paths part, so `engine::job` using `store::files` counts as `engine` using
`store`. A name that a parent passes on from a child belongs to that child. What a parent's own file defines is one
more module beside its children: they may use it, or it may use them, but not both.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# A crate's folder, then the names of nested modules.
Module = tuple[str, ...]
Import = tuple[Module, Module]

NOT_CODE = re.compile(r'//[^\n]*|\br(#*)".*?"\1|\'(?:\\.|[^\\\'])\'|"(?:\\.|[^\\"])*"', re.S)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.S | re.M)
USE = re.compile(r"\buse\s+([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
ITEM = re.compile(r"\b(?:fn|struct|enum|trait|type|const|static|macro_rules!)\s+(\w+)")


def flattened(tree: str) -> Iterator[list[str]]:
    """The paths of a `use` tree."""
    group = re.compile(r"([\w:]*)\{([^{}]*)\}")
    tree = re.sub(r"\s+as\s+\w+|\s", "", tree)
    while group.search(tree):
        tree = group.sub(lambda found: ",".join(found[1] + part for part in found[2].split(",") if part), tree)
    return (path.split("::") for path in tree.split(","))


class Rust:
    def __init__(self, files: list[Path]) -> None:
        roots = [file.parent for file in files if file.name in ("lib.rs", "main.rs")]
        self.code: dict[Module, str] = {}
        for file in files:
            root = max((root for root in roots if root in file.parents), key=lambda it: len(it.parts), default=None)
            if root:
                names = [name for name in file.relative_to(root).with_suffix("").parts if name != "mod"]
                module = (str(root), *(() if names in (["lib"], ["main"]) else names))
                self.code[module] = UNIT_TESTS.sub("", NOT_CODE.sub("", file.read_text()))

    def defines(self, module: Module, name: str) -> bool:
        return name in ITEM.findall(self.code[module])

    def uses(self, module: Module) -> list[list[str]]:
        return [path for tree in USE.findall(self.code[module]) for path in flattened(tree)]

    def resolve(self, module: Module, path: list[str]) -> Module | None:
        """The module that defines what `path` names, or None if that lies in another crate."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.code:
            return None
        for name in path:
            if name in ("crate", "super"):
                module = module[:1] if name == "crate" else module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif name != "self":
                return self.origin(module, name)
        return module

    def origin(self, module: Module, name: str) -> Module | None:
        if name == "*" or self.defines(module, name):
            return module
        uses = self.uses(module)
        if named := next((path for path in uses if path[-1] == name), None):
            return self.resolve(module, named)
        globbed = (self.resolve(module, path) for path in uses if path[-1] == "*")
        return next((source for source in globbed if source and self.defines(source, name)), module)

    def imports(self) -> Iterator[Import]:
        for module, code in self.code.items():
            rest = USE.sub("", code)
            paths = [path.split("::") for path in PATH.findall(rest)]
            for path in self.uses(module):
                # A parent that only passes a child's name on does not depend on it.
                if (*module, path[0]) not in self.code or re.search(rf"\b{re.escape(path[-1])}\b", rest):
                    paths.append(path)
            yield from ((module, source) for path in paths if (source := self.resolve(module, path)))


def python_imports(files: list[Path]) -> Iterator[Import]:
    """By file name, preferring one in the same folder. The tests put several folders on one search path."""
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                whole = getattr(node, "module", None)
                for name in [whole] if whole else [alias.name for alias in node.names]:
                    named = [other for other in files if other.stem == name.rpartition(".")[2]]
                    for other in [other for other in named if other.parent == file.parent] or named:
                        yield ("python", str(file)), ("python", str(other))


def circles(imports: list[Import]) -> Iterator[str]:
    graph: dict[Module, dict[Module, str]] = defaultdict(dict)
    for user, used in imports:
        shared = next((at for at, pair in enumerate(zip(user, used, strict=False)) if pair[0] != pair[1]), None)
        depth = min(len(user), len(used)) if shared is None else shared
        if user != used:
            graph[user[: depth + 1]][used[: depth + 1]] = f"{'::'.join(user)} uses {'::'.join(used)}"
    while True:
        try:
            return graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield "; ".join(graph[user][used] for user, used in zip(circle, circle[1:], strict=False))
            del graph[circle[0]][circle[1]]


def main(files: list[Path]) -> int:
    rust, python = ([file for file in files if file.suffix == suffix] for suffix in (".rs", ".py"))
    found = list(circles([*Rust(rust).imports(), *python_imports(python)]))
    for circle in found:
        print(f"these import each other: {circle}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main([Path(name) for name in sys.argv[1:]]))
