"""Reads the imports of the Python package, wherever they stand in a file."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from import_check.sources import LibraryImport, Sources

PACKAGE = Path("python/reknit")

Name = tuple[str, ...]
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class _Module:
    def __init__(self, file: Path, text: str) -> None:
        self.file = file
        self.is_package = file.stem == "__init__"
        self._package = file.parent.relative_to(PACKAGE.parent).parts
        self.name = self._package if self.is_package else (*self._package, file.stem)
        self._nodes = list(ast.walk(ast.parse(text, str(file))))
        self.statements = list(self._statements())
        self._bound: dict[str | None, list[Name]] = {}
        for _, alias, name in self.statements:
            self._bound.setdefault(alias, []).append(name)
        self._defined = {node.name for node in self._nodes if isinstance(node, _DEFINITIONS)}
        self._defined |= {node.id for node in self._nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}

    def defines(self, name: str) -> bool:
        return name in self._defined

    def imported_as(self, bound: str) -> list[Name]:
        return self._bound.get(bound, [])

    def references(self) -> Iterator[tuple[int, Name]]:
        """Every name that the file imports, or reaches through an import, with its line."""
        used = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        for line, alias, name in self.statements:
            is_reexport = self.is_package and name[0] == PACKAGE.name and alias not in {*used, None, "*", name[0]}
            if not is_reexport and (alias != name[0] or len(name) > 1 or name[0] != PACKAGE.name):
                yield line, name
        inner = {node.value for node in self._nodes if isinstance(node, ast.Attribute)}
        for node in self._nodes:
            if node not in inner and (dotted := _dotted(node)):
                yield from ((node.lineno, name + dotted[1:]) for name in self.imported_as(dotted[0]))
            elif isinstance(node, ast.Call) and (name := self._imported_by_call(node)):
                yield node.lineno, name

    def _statements(self) -> Iterator[tuple[int, str | None, Name]]:
        """The line, the name that is bound, and what it stands for."""
        for node in self._nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    name = tuple(alias.name.split("."))
                    yield alias.lineno, alias.asname, name
                    if not alias.asname:
                        yield alias.lineno, name[0], name[:1]
            elif isinstance(node, ast.ImportFrom):
                module = self._absolute("." * node.level + (node.module or ""))
                yield from ((name.lineno, name.asname or name.name, (*module, name.name)) for name in node.names)

    def _imported_by_call(self, call: ast.Call) -> Name:
        function = _dotted(call.func)
        functions = {name[-1] for name in [function, *self.imported_as(".".join(function))] if name}
        first = next(iter([*call.args, *(keyword.value for keyword in call.keywords)]), None)
        if functions & {"import_module", "__import__"} and isinstance(first, ast.Constant):
            return self._absolute(first.value)
        return ()

    def _absolute(self, name: str) -> Name:
        rest = name.lstrip(".")
        dots = len(name) - len(rest)
        start = self._package[: len(self._package) + 1 - dots] if dots else ()
        return (*start, *filter(None, rest.split(".")))


def read(root: Path) -> Sources:
    files = sorted(path.relative_to(root) for suffix in ("py", "pyi") for path in (root / PACKAGE).rglob(f"*.{suffix}"))
    parsed = [_Module(file, (root / file).read_text()) for file in files]
    modules = {module.name: module for module in reversed(parsed)}
    sources = Sources(files=dict.fromkeys(files, PACKAGE), libraries=set(sys.stdlib_module_names))
    for module in parsed:
        for line, name in module.references():
            for target in _resolve(name, modules, frozenset()):
                if isinstance(target, Path):
                    sources.add(module.file, line, target, ".".join(name))
                else:
                    sources.library_imports.add(LibraryImport(module.file, line, target))
                    sources.libraries.add(target[0])
    return sources


def _resolve(name: Name, modules: dict[Name, _Module], seen: frozenset[Name]) -> Iterator[Path | Name]:
    """The files, and the names in libraries, that a dotted name leads to."""
    if name[0] != PACKAGE.name:
        yield name
        return
    length = max((length for length in range(len(name) + 1) if name[:length] in modules), default=0)
    if name in seen or not length:
        return
    module, rest = modules[name[:length]], name[length:]
    if not rest:
        origins = []
    elif rest == ("*",):
        origins = [origin for _, alias, origin in module.statements if alias]
    elif module.defines(rest[0]) and not module.imported_as(rest[0]):
        origins = []
    else:
        origins = [origin + rest[1:] for origin in module.imported_as(rest[0])]
        stars = [star[:-1] for star in module.imported_as("*") if star[:-1] in modules]
        origins += [star + rest for star in stars if modules[star].defines(rest[0])]
    # A package's `__init__` only passes on what it imports.
    if not (module.is_package and origins) or rest == ("*",):
        yield module.file
    for origin in origins:
        yield from _resolve(origin, modules, seen | {name})


def _dotted(node: ast.AST) -> Name:
    """`a.b.c` as a tuple. Empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()
