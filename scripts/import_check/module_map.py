"""The table under "Modules" in docs/architecture.md, and the check of imports against it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import networkx
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from import_check.circles import shortest_circle
from import_check.sources import Problem, Sources

DOCUMENT = Path("docs/architecture.md")
COLUMNS = ["module", "what it is for", "may import", "must never know"]
#: After a module's path, this says that only the rows that list the module themselves may import it.
RESTRICTED = "(restricted)"


@dataclass
class Row:
    path: Path
    line: int
    restricted: bool
    may_import: list[str]
    never: list[str]


class ModuleMap:
    def __init__(self, root: Path, sources: Sources) -> None:
        self._sources = sources
        self._problems: list[Problem] = []
        self._rows: dict[Path, Row] = {}
        self._read_table((root / DOCUMENT).read_text())

        self._row_of = {file: row for file in sources.files if (row := self._longest_match(file))}
        self._crate_of = {row.path: sources.files[file] for file, row in self._row_of.items()}
        self._listed = networkx.DiGraph()
        self._listed.add_nodes_from(self._rows)
        self._forbidden_rows: dict[Path, set[Path]] = {path: set() for path in self._rows}
        self._forbidden_libraries: dict[Path, list[tuple[str, ...]]] = {path: [] for path in self._rows}
        for row in self._rows.values():
            self._resolve_names(row)

    def check(self) -> Iterator[Problem]:
        yield from self._problems
        if circle := shortest_circle(self._listed):
            text = f"{DOCUMENT}: the map has a circle: " + " -> ".join(map(str, [*circle, circle[0]]))
            yield Problem(text, (DOCUMENT, *circle))
        yield from self._check_files()
        yield from self._check_imports()
        yield from self._check_library_imports()

    def describe_imports(self) -> Iterator[str]:
        imported: dict[Path, set[Path]] = {path: set() for path in self._rows}
        for edge in self._sources.imports:
            if edge.file in self._row_of and edge.target in self._row_of:
                imported[self._row_of[edge.file].path].add(self._row_of[edge.target].path)
        for path, targets in imported.items():
            yield f"{path}: " + ", ".join(map(str, sorted(targets - {path})))

    def _read_table(self, text: str) -> None:
        heading, tables = None, []
        for block in SyntaxTreeNode(MarkdownIt().enable("table").parse(text)).children:
            if block.type == "heading":
                heading = _text(block)
            elif block.type == "table" and heading == "Modules":
                tables.append([node for node in block.walk() if node.type == "tr"])
        if len(tables) != 1 or [_text(cell) for cell in tables[0][0].children] != COLUMNS:
            text = f'{DOCUMENT}: "## Modules" must have one table, with the columns {" | ".join(COLUMNS)}'
            self._problems.append(Problem(text, (DOCUMENT,)))
            return
        for line in tables[0][1:]:
            module, _, may_import, never = line.children
            number, paths = line.map[0] + 1, _code(module)
            if len(paths) != 1 or Path(paths[0]) in self._rows:
                text = f"{DOCUMENT}:{number}: a row begins with one path in backticks, which no other row has"
                self._problems.append(Problem(text, (DOCUMENT,)))
                continue
            path = Path(paths[0])
            self._rows[path] = Row(path, number, RESTRICTED in _text(module), _code(may_import), _code(never))

    def _longest_match(self, file: Path) -> Row | None:
        return next((self._rows[path] for path in [file.with_suffix(""), *file.parents] if path in self._rows), None)

    def _resolve_names(self, row: Row) -> None:
        if row.path not in self._crate_of:
            self._complain(row, f"no source file belongs to {row.path}")
            return
        for name in row.may_import:
            rows = self._rows_named(name, row)
            if not rows:
                self._complain(row, f"`{name}` does not name one other row")
            self._listed.add_edges_from((row.path, other) for other in rows)
        for name in row.never:
            rows = self._rows_named(name, row)
            self._forbidden_rows[row.path].update(rows)
            library = tuple(re.split(r"::|\.", name.replace("-", "_")))
            if library[0] in self._sources.libraries:
                self._forbidden_libraries[row.path].append(library)
            elif not rows:
                self._complain(row, f"`{name}` names neither one other row nor a library, so it cannot be checked")

    def _rows_named(self, name: str, row: Row) -> list[Path]:
        """Within a crate, the end of a path names one row. A path into another crate names all the rows under it."""
        crate, parts = self._crate_of[row.path], Path(name).parts
        others = [path for path in self._crate_of if path != row.path]
        near = [path for path in others if self._crate_of[path] == crate and path.parts[-len(parts) :] == parts]
        for nearest in (row.path / name, row.path.parent / name, crate / name):
            if nearest in near:
                return [nearest]
        if near:
            return near if len(near) == 1 else []
        return [path for path in others if self._crate_of[path] != crate and path.is_relative_to(name)]

    def _complain(self, row: Row, text: str) -> None:
        self._problems.append(Problem(f"{DOCUMENT}:{row.line}: {text}", (DOCUMENT, row.path)))

    def _check_files(self) -> Iterator[Problem]:
        missing: dict[Path, list[Path]] = {}
        for file, crate in sorted(self._sources.files.items()):
            if file not in self._row_of:
                missing.setdefault(crate, []).append(file)
        for crate, files in missing.items():
            names = ", ".join(str(file.relative_to(crate)) for file in files)
            yield Problem(f"{DOCUMENT} has no row for these files of {crate}: {names}", tuple(files))

    def _check_imports(self) -> Iterator[Problem]:
        reachable = {path: networkx.descendants(self._listed, path) for path in self._rows}
        reported = set()
        for edge in sorted(self._sources.imports):
            row, target = self._row_of.get(edge.file), self._row_of.get(edge.target)
            if not row or not target or row is target or (edge.file, target.path) in reported:
                continue
            if target.path in self._forbidden_rows[row.path]:
                reason = f"{row.path} must never know {target.path}"
            elif target.restricted and not self._listed.has_edge(row.path, target.path):
                reason = f"{target.path} is restricted, and {row.path} does not list it"
            elif target.path not in reachable[row.path]:
                reason = f"{row.path} may not import {target.path}"
            else:
                continue
            reported.add((edge.file, target.path))
            yield Problem(f"{edge}, but {reason}", (edge.file,))

    def _check_library_imports(self) -> Iterator[Problem]:
        reported = set()
        for used in sorted(self._sources.library_imports):
            row = self._row_of.get(used.file)
            for library in self._forbidden_libraries[row.path] if row else []:
                if _brings_in(used.name, library) and (used.file, library) not in reported:
                    reported.add((used.file, library))
                    join = "::".join if used.file.suffix == ".rs" else ".".join
                    reason = f"{row.path} must never know {join(library)}"
                    yield Problem(f"{used.file}:{used.line} imports {join(used.name)}, but {reason}", (used.file,))


def _brings_in(imported: tuple[str, ...], library: tuple[str, ...]) -> bool:
    return imported[: len(library)] == library or (
        imported[-1] == "*" and imported[:-1] == library[: len(imported) - 1]
    )


def _text(node: SyntaxTreeNode) -> str:
    return node.children[0].content


def _code(cell: SyntaxTreeNode) -> list[str]:
    return [node.content for node in cell.walk() if node.type == "code_inline"]
