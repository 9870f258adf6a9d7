"""Reads the imports of the workspace's crates, and finds structs that are shared out over several files."""

from pathlib import Path

import tomllib

from import_check.rust_names import Crate, Item, Name, Scope, Target, resolve
from import_check.rust_syntax import CrateSyntax, Mention
from import_check.sources import LibraryImport, Sources

_ROOT_FILES = ["lib.rs", "main.rs", "bin/*.rs", "bin/*/main.rs"]


def read(root: Path) -> Sources:
    sources = Sources(libraries={"std"})
    externs: dict[str, Scope | Name] = {name: ("std",) for name in ("std", "core", "alloc")}
    crates: list[CrateSyntax] = []
    for pattern in _manifest(root)["workspace"]["members"]:
        for member in sorted(root.glob(pattern)):
            manifest, folder = _manifest(member), member.relative_to(root) / "src"
            for dependency in map(_identifier, manifest.get("dependencies", {})):
                externs.setdefault(dependency, (dependency,))
            own = _read_package(root, folder, externs, sources)
            if own and own[0].scope.file.name == "lib.rs":
                externs[_identifier(manifest["package"]["name"])] = own[0].scope
            crates += own
    sources.libraries |= {name[0] for name in externs.values() if isinstance(name, tuple)}
    for crate in crates:
        _add_imports(crate, sources)
        _check_impls(crate, sources)
    return sources


def _read_package(root: Path, folder: Path, externs: dict[str, Scope | Name], sources: Sources) -> list[CrateSyntax]:
    files = [path.relative_to(root) for pattern in _ROOT_FILES for path in sorted((root / folder).glob(pattern))]
    crates = [CrateSyntax(root, file, Crate(externs), sources) for file in files]
    for file in sorted(path.relative_to(root) for path in (root / folder).rglob("*.rs")):
        if any(file in crate.product_files for crate in crates):
            sources.files[file] = folder
        elif not any(file in crate.files for crate in crates):
            sources.complain(file, 1, "no `mod` leads to this file, so its imports cannot be checked")
    return crates


def _add_imports(crate: CrateSyntax, sources: Sources) -> None:
    def add(mention: Mention, targets: list[Target]) -> None:
        # A module is only a way to its items, and each path through it is a mention of its own.
        for target in targets:
            if isinstance(target, Item):
                sources.add(mention.scope.file, mention.line, target.file, "::".join(mention.path))
            elif isinstance(target, tuple):
                sources.library_imports.add(LibraryImport(mention.scope.file, mention.line, target))

    for mention in crate.paths:
        add(mention, resolve(mention.scope, mention.path))
    for mention in crate.serde_paths:
        add(mention, resolve(mention.scope, (*mention.path, "*")) + resolve(mention.scope, mention.path))
    for call in crate.macro_calls:
        files = call.scope.crate.macros.get("::".join(call.path), [])
        if call.scope.file not in files:
            add(call, [Item(file) for file in files])


def _check_impls(crate: CrateSyntax, sources: Sources) -> None:
    for impl in crate.inherent_impls:
        targets = resolve(impl.scope, impl.path)
        for item in (target for target in targets if isinstance(target, Item)):
            if item.alias_of:
                targets += [more for more in resolve(item.alias_of.scope, item.alias_of.path) if more not in targets]
            elif item.has_private_fields and item.file != impl.scope.file:
                text = f"`impl {'::'.join(impl.path)}` belongs in {item.file}, since the struct has private fields"
                sources.complain(impl.scope.file, impl.line, text)


def _manifest(folder: Path) -> dict:
    return tomllib.loads((folder / "Cargo.toml").read_text())


def _identifier(name: str) -> str:
    return name.replace("-", "_")
