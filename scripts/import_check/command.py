"""Checks the imports of every crate and of the Python package.

It fails on an import circle, on an import that goes against the table under "Modules" in docs/architecture.md, and on
a struct whose private fields are shared out over several files.
"""

import argparse
from pathlib import Path

from import_check import circles, module_map, python, rust


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help="report only what concerns these files and folders of the repository")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[2], help="the repository")
    parser.add_argument("--graph", action="store_true", help="print which rows each row imports, and check nothing")
    arguments = parser.parse_args(argv)
    root, paths = arguments.root, [Path(path) for path in arguments.paths]
    for path in paths:
        if not (root / path).exists():
            parser.error(f"{path} is not in {root}")

    sources = rust.read(root) + python.read(root)
    table = module_map.ModuleMap(root, sources)
    if arguments.graph:
        print(*table.describe_imports(), sep="\n")
        return 0

    problems = [*sources.problems, *circles.find(sources.imports), *table.check()]
    problems = [problem for problem in problems if not paths or problem.concerns(paths)]
    for problem in problems:
        print(problem.text)
    return 1 if problems else 0
