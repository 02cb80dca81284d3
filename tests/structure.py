#!/usr/bin/env python3
"""Checks that each module of the crate imports only from those above it in `ORDER`, and that no
files of the crate or of a binding import each other in a circle. A re-exported name counts for the file that defines it."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = """
    member_id error vote quantity config runtime reduce compress protocol succession call algorithms transport net engine timeline trace actors
    federated communicator actors/group training aggregate sketch table sim binding cli bin fuzzing
"""
ORDER = LAYERS.split()

Module = tuple[str, ...]


def paths(tree: str) -> Iterator[list[str]]:
    """`a::{b, c::{d}}` gives `a::b` and `a::c::d`, in parts."""
    while innermost := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        leaves = [
            innermost[1] + it.strip() for it in innermost[2].split(",") if it.strip()
        ]
        tree = tree.replace(innermost[0], ",".join(leaves))
    for path in tree.split(","):
        yield [
            part for part in path.split(" as ")[0].strip().split("::") if part != "self"
        ]


def read_code(source: Path) -> dict[Module, str]:
    code = {}
    for file in source.rglob("*.rs"):
        module = file.relative_to(source).with_suffix("").parts
        text = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0]
        if "tests" not in module:
            code[module[:-1] if module[-1] in ("mod", "lib") else module] = re.sub(
                "//.*", "", text
            )
    return code


# The code of the package that is being checked.
CODE: dict[Module, str] = {}


def used(module: Module, visibility: str) -> Iterator[list[str]]:
    for tree in re.findall(
        rf"^\s*{visibility}use ([^;]+);", CODE[module], re.MULTILINE
    ):
        yield from paths(tree)


def definer(module: Module, path: list[str]) -> Module | None:
    """The file that has what `module` calls `path`, unless another crate does."""
    if path[0] not in ("crate", "super") and (*module, path[0]) not in CODE:
        return None
    for part in path:
        if part in ("crate", "super"):
            module = module[:-1] if part == "super" else ()
        elif (*module, part) in CODE:
            module = (*module, part)
        else:
            passed_on = (
                it for it in used(module, r"(?:pub\S* (?:\S+\) )?)?") if it[-1] == part
            )
            return next((definer(module, it) for it in passed_on), module)
    return module


def imports(module: Module) -> set[Module]:
    body = re.sub(r"use [^;]+;|pub\(in [\w:]+\)", "", CODE[module])
    inline = [it.split("::") for it in re.findall(r"\b(?:crate|super)::[\w:]*\w", body)]
    found = (definer(module, path) for path in [*used(module, ""), *inline])
    return {it for it in found if it and it != module}


def layer(module: Module) -> int:
    folder = "/".join(module[:2])
    return ORDER.index(folder if folder in ORDER else module[0])


def faults(folder: str) -> Iterator[str]:
    CODE.clear()
    CODE.update(read_code(ROOT / folder))
    graph = {module: imports(module) for module in CODE if module}
    for module, others in graph.items():
        for other in others:
            if folder == "src" and layer(other) > layer(module):
                yield f"{'/'.join(module)} imports {'/'.join(other)}, which is below it"
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1]
            yield f"a circle in {folder}: {' <- '.join(map('/'.join, circle))}"
            imported, importer = next(pairwise(circle))
            graph[importer].remove(imported)


found = [it for folder in ("src", "python/src", "capi/src") for it in faults(folder)]
sys.exit("\n".join(found) or 0)
