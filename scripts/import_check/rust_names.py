"""Rust's scopes, and which definition a path leads to. Paths are resolved as the compiler does, apart from types."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Name = tuple[str, ...]


@dataclass(eq=False)
class Crate:
    #: The crates that a path can begin with: the root of one in the workspace, or the name of a library.
    externs: "dict[str, Scope | Name]"
    #: The files that define each `macro_rules!`.
    macros: dict[str, list[Path]] = field(default_factory=dict)


@dataclass(eq=False)
class Item:
    """Anything with a name, apart from a module."""

    file: Path
    #: Whether a path can go on after it, as it does in `Type::function`.
    is_type: bool = True
    has_private_fields: bool = False
    alias_of: "Use | None" = None


@dataclass(eq=False)
class Use:
    scope: "Scope"
    path: Name
    is_public: bool = False


@dataclass(eq=False)
class Scope:
    """A module, or a block within one."""

    crate: Crate
    file: Path
    parent: "Scope | None" = None
    is_block: bool = False
    names: "dict[str, list[Item | Scope | Use]]" = field(default_factory=dict)
    globs: list[Use] = field(default_factory=list)
    #: The words in macro calls that stand where items do. The macro may define any of them.
    macro_words: set[str] = field(default_factory=set)

    def define(self, name: str, meaning: "Item | Scope | Use") -> None:
        self.names.setdefault(name, []).append(meaning)

    def outwards(self) -> "Iterator[Scope]":
        yield self
        if self.parent:
            yield from self.parent.outwards()

    def module(self) -> "Scope":
        return next(scope for scope in self.outwards() if not scope.is_block)

    def root(self) -> "Scope":
        return [*self.outwards()][-1]


#: A tuple is a path in a library.
Target = Item | Scope | Name
#: The `use` declarations that are being followed. Globs may lead in a circle.
Followed = frozenset[Use]


def resolve(scope: Scope, path: Name, followed: Followed = frozenset()) -> list[Target]:
    """A path that begins with `::` has an empty first part. One that ends with `*` gives all that a glob imports."""
    if path[0] == "":
        targets, rest = _extern(scope, path[1]), path[2:]
    else:
        targets, rest = _first_part(scope, path[0], len(path) > 1, followed), path[1:]
    for index, part in enumerate(rest):
        continues = index + 1 < len(rest)
        targets = [found for target in targets for found in _next_part(target, part, continues, scope, followed)]
    return targets


def _extern(scope: Scope, name: str) -> list[Target]:
    return [scope.crate.externs[name]] if name in scope.crate.externs else []


def _first_part(scope: Scope, name: str, continues: bool, followed: Followed) -> list[Target]:
    if name == "crate":
        return [scope.root()]
    if name in ("self", "super"):
        return _next_part(scope.module(), name, continues, scope, followed)
    for outer in scope.outwards():
        if found := _member(outer, name, continues, scope, followed):
            return found
        if not outer.is_block:
            break
    return _extern(scope, name) if continues or followed else []


def _next_part(target: Target, name: str, continues: bool, user: Scope, followed: Followed) -> list[Target]:
    if name == "self" or isinstance(target, Item):
        return [target]
    if isinstance(target, tuple):
        return [(*target, name)]
    if name == "super":
        return [target.parent.module()] if target.parent else []
    if name == "*":
        return _everything(target, user, followed)
    if found := _member(target, name, continues, user, followed):
        return found
    if name in target.crate.macros:
        return [Item(file) for file in target.crate.macros[name]]
    # The compiler has found it, so a macro defines it here.
    return [Item(target.file)]


def _member(scope: Scope, name: str, continues: bool, user: Scope, followed: Followed) -> list[Target]:
    found: list[Target] = []
    for meaning in scope.names.get(name, []):
        found += _follow(meaning, user, followed) if isinstance(meaning, Use) else [meaning]
    found = [target for target in found if not (continues and isinstance(target, Item) and not target.is_type)]
    if found:
        return found
    for glob in scope.globs:
        for module in _follow(glob, user, followed):
            if isinstance(module, Scope):
                inside = _member(module, name, continues, scope, followed | {glob})
                found += inside or ([Item(module.file)] if name in module.macro_words else [])
    return found


def _everything(module: Scope, user: Scope, followed: Followed) -> list[Target]:
    found: list[Target] = [Item(module.file)] if module.macro_words else []
    for meanings in module.names.values():
        for meaning in meanings:
            found += _follow(meaning, user, followed) if isinstance(meaning, Use) else [meaning]
    for glob in module.globs:
        for inner in _follow(glob, user, followed):
            found += _next_part(inner, "*", False, module, followed | {glob})
    return found


def _follow(use: Use, user: Scope, followed: Followed) -> list[Target]:
    is_visible = use.is_public or use.scope in user.outwards()
    return resolve(use.scope, use.path, followed | {use}) if is_visible and use not in followed else []
