"""What is read from source files, in any language. Paths are relative to the repository."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, order=True)
class Import:
    file: Path
    line: int
    #: The file that defines what is imported.
    target: Path
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} imports {self.name} from {self.target}"


@dataclass(frozen=True, order=True)
class LibraryImport:
    """An import from outside the repository. The last part of `name` is `*` for a glob."""

    file: Path
    line: int
    name: tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    text: str
    paths: tuple[Path, ...]

    def concerns(self, prefixes: list[Path]) -> bool:
        return any(path.is_relative_to(prefix) for path in self.paths for prefix in prefixes)


@dataclass
class Sources:
    #: Each source file, with the folder that holds the sources of its crate or package.
    files: dict[Path, Path] = field(default_factory=dict)
    imports: set[Import] = field(default_factory=set)
    library_imports: set[LibraryImport] = field(default_factory=set)
    #: The names of the libraries that could be imported.
    libraries: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)

    def __add__(self, other: "Sources") -> "Sources":
        return Sources(
            self.files | other.files,
            self.imports | other.imports,
            self.library_imports | other.library_imports,
            self.libraries | other.libraries,
            self.problems + other.problems,
        )

    def add(self, file: Path, line: int, target: Path, name: str) -> None:
        if target != file:
            self.imports.add(Import(file, line, target, name))

    def complain(self, file: Path, line: int, text: str) -> None:
        self.problems.append(Problem(f"{file}:{line}: {text}", (file,)))
