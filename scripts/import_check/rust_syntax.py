"""Reads one crate's files into scopes, and lists the paths that they mention. Test code is left out."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

from import_check.rust_names import Crate, Item, Name, Scope, Use
from import_check.sources import Sources

_PARSER = Parser(Language(tree_sitter_rust.language()))
_TYPES = {"struct_item", "enum_item", "union_item", "trait_item", "type_item"}
_VALUES = {"function_item", "function_signature_item", "const_item", "static_item"}
_WORDS = {"identifier", "type_identifier", "crate", "self", "super", "metavariable"}
_PATHS = {"scoped_identifier", "scoped_type_identifier"}
_COMMENTS = {"line_comment", "block_comment"}


@dataclass
class Mention:
    scope: Scope
    line: int
    path: Name


class CrateSyntax:
    def __init__(self, root: Path, file: Path, crate: Crate, sources: Sources) -> None:
        self._root, self._sources = root, sources
        #: All the files of the crate, and those of them that hold more than tests.
        self.files: set[Path] = set()
        self.product_files: set[Path] = set()
        self.paths: list[Mention] = []
        #: Paths that stand for all of a module's items, if they lead to a module.
        self.serde_paths: list[Mention] = []
        self.macro_calls: list[Mention] = []
        self.inherent_impls: list[Mention] = []
        self.scope = Scope(crate, file)
        self._read_file(self.scope, file.parent)

    def _read_file(self, module: Scope, folder: Path) -> None:
        tree = _PARSER.parse((self._root / module.file).read_bytes()).root_node
        self.files.add(module.file)
        self.product_files.add(module.file)
        if tree.has_error:
            self._sources.complain(module.file, 1, "this file cannot be parsed")
        self._visit_children(tree, module, folder)

    def _visit_children(self, parent: Node, scope: Scope, folder: Path) -> None:
        """`folder` is where the files of child modules are."""
        attributes: list[Node] = []
        for node in parent.named_children:
            if node.type == "attribute_item":
                attributes.append(node.named_children[0])
            elif node.type == "inner_attribute_item" and _is_for_tests(node.named_children[0]):
                return
            elif node.type not in _COMMENTS:
                for_tests = any(map(_is_for_tests, attributes))
                if node.type == "mod_item":
                    self._visit_module(node, attributes, for_tests, scope, folder)
                elif not for_tests and not (node == parent.child_by_field_name("name") and _names_itself(parent)):
                    for part in [*attributes, node]:
                        self._visit(part, scope, folder)
                attributes = []

    def _visit_module(self, node: Node, attributes: list[Node], for_tests: bool, scope: Scope, folder: Path) -> None:
        name, body = _text(node.child_by_field_name("name")), node.child_by_field_name("body")
        file, folder = scope.file, folder / name
        if not body:
            file = next(
                (path for path in [folder / "mod.rs"] if (self._root / path).exists()), folder.with_suffix(".rs")
            )
            for attribute in attributes:
                if _text(attribute.named_children[0]) == "path":
                    value = _text(attribute.child_by_field_name("value")).strip('"')
                    file = Path(os.path.normpath(scope.file.parent / value))
                    folder = file.parent
        if for_tests:
            below = (self._root / folder).rglob("*.rs") if folder.name == name else []
            self.files |= {file, *(path.relative_to(self._root) for path in below)}
            return
        module = Scope(scope.crate, file, scope)
        scope.define(name, module)
        if body:
            self._visit_children(body, module, folder)
        elif (self._root / file).exists():
            self._read_file(module, folder)
        else:
            self._sources.complain(scope.file, _line(node), f"there is no file {file}")

    def _visit(self, node: Node, scope: Scope, folder: Path) -> None:
        if node.type == "visibility_modifier":
            return
        if node.type == "use_declaration":
            self._visit_use(node, scope)
        elif node.type == "extern_crate_declaration":
            name = _text(node.child_by_field_name("name"))
            use = Use(scope, ("crate",) if name == "self" else ("", name), is_public=True)
            alias = _text(node.child_by_field_name("alias") or node.child_by_field_name("name"))
            scope.define(alias, use)
            if name == "self":
                scope.crate.externs[alias] = scope.root()
        elif node.type == "token_tree":
            self._visit_tokens(node, scope, ())
        elif node.type in _WORDS | _PATHS and (path := _path(node)):
            self.paths.append(Mention(scope, _line(node), path))
        elif node.type in _PATHS:
            # The path begins with a type, as in `<T as Trait>::item`.
            self._visit(node.child_by_field_name("path"), scope, folder)
        elif node.type == "block":
            self._visit_children(node, Scope(scope.crate, scope.file, scope, is_block=True), folder)
        else:
            self._note(node, scope)
            self._visit_children(node, scope, folder)

    def _note(self, node: Node, scope: Scope) -> None:
        """Records what a node defines or does, apart from the paths in it."""
        field = node.child_by_field_name
        if node.type in _TYPES | _VALUES and not _is_associated(node):
            alias = _type_path(field("type")) if node.type == "type_item" else ()
            private = node.type == "struct_item" and _has_private_fields(field("body"))
            item = Item(scope.file, node.type in _TYPES, private, Use(scope, alias) if alias else None)
            scope.define(_text(field("name")), item)
        elif node.type == "impl_item" and not field("trait") and (path := _type_path(field("type"))):
            self.inherent_impls.append(Mention(scope, _line(node), path))
        elif node.type == "macro_definition":
            scope.crate.macros.setdefault(_text(field("name")), []).append(scope.file)
        elif node.type == "macro_invocation":
            self.macro_calls.append(Mention(scope, _line(node), _path(field("macro"))))
            if not scope.is_block and node.parent.type in ("source_file", "declaration_list", "expression_statement"):
                scope.macro_words |= {_text(word) for word in node.children[-1].children if word.type == "identifier"}
        elif node.type == "attribute" and _text(node.named_children[0]) == "serde":
            for key, _, value in _triples(node.children[-1].children):
                if value.type == "string_literal" and not _text(key).startswith(("rename", "alias", "tag", "content")):
                    self.serde_paths.append(Mention(scope, _line(value), tuple(_text(value).strip('"').split("::"))))

    def _visit_use(self, node: Node, scope: Scope) -> None:
        is_public = node.children[0].type == "visibility_modifier"
        for leaf, path, name in _use_tree(node.child_by_field_name("argument"), ()):
            if name == "*":
                scope.globs.append(Use(scope, path[:-1], is_public))
            else:
                scope.define(name, Use(scope, path, is_public))
            # A re-export is an import only where the file also mentions the name. A trait needs no mention.
            if not is_public or name == "_":
                self.paths.append(Mention(scope, _line(leaf), path))

    def _visit_tokens(self, tree: Node, scope: Scope, prefix: Name) -> None:
        """Finds the paths in the input of a macro or an attribute, which the grammar leaves as tokens."""
        tokens = [token for token in tree.children if token.type not in _COMMENTS]
        path: Name = ()
        for before, token, after in _triples([tree, *tokens, tree]):
            continues = before.type == "::" and bool(path)
            if token.type in _WORDS or (token.type == "*" and (continues or prefix)):
                if before.type == ".":
                    continue
                start = path if continues else ("",) if before.type == "::" else prefix
                path = (*start, _word(token))
                if after.type == "!":
                    self.macro_calls.append(Mention(scope, _line(token), path))
                if after.type != ":":
                    self.paths.append(Mention(scope, _line(token), path))
            elif token.type != "::":
                if token.type in ("token_tree", "token_repetition"):
                    self._visit_tokens(token, scope, path if continues else ())
                path = ()


def _use_tree(node: Node, prefix: Name) -> Iterator[tuple[Node, Name, str]]:
    """Each leaf of a `use`, with its whole path and the name that it binds."""
    field = node.child_by_field_name
    if node.type == "use_list":
        for child in node.named_children:
            if child.type not in _COMMENTS:
                yield from _use_tree(child, prefix)
    elif node.type == "scoped_use_list":
        yield from _use_tree(field("list"), prefix + (_path(field("path")) if field("path") else ("",)))
    elif node.type == "use_wildcard":
        yield node, (*prefix, *itertools.chain(*map(_path, node.named_children)), "*"), "*"
    else:
        path = prefix + _path(field("path") if node.type == "use_as_clause" else node)
        if len(path) > 1 and path[-1] == "self":
            path = path[:-1]
        yield node, path, _text(field("alias")) if node.type == "use_as_clause" else path[-1]


def _path(node: Node) -> Name:
    """Empty unless the node is made of names alone."""
    if node.type in _WORDS:
        return (_word(node),)
    if node.type not in _PATHS:
        return ()
    start = node.child_by_field_name("path")
    prefix = _path(start) if start else ("",)
    return (*prefix, _word(node.child_by_field_name("name"))) if prefix else ()


def _type_path(node: Node) -> Name:
    return _path(node.child_by_field_name("type") if node.type == "generic_type" else node)


def _has_private_fields(body: Node | None) -> bool:
    if not body:
        return False
    if body.type == "ordered_field_declaration_list":
        public = [node for node in body.named_children if _text(node) == "pub"]
        return len(public) < len(body.children_by_field_name("type"))
    return any(_text(field.children[0]) != "pub" for field in body.named_children if field.type == "field_declaration")


def _names_itself(node: Node) -> bool:
    return node.type in _TYPES | _VALUES | {"enum_variant", "macro_definition"}


def _is_associated(item: Node) -> bool:
    return item.parent.type == "declaration_list" and item.parent.parent.type in ("impl_item", "trait_item")


def _is_for_tests(attribute: Node) -> bool:
    text = "".join(_text(attribute).split())
    return text in ("test", "cfg(test)") or text.startswith("cfg(all(test,")


def _triples(nodes: list[Node]) -> Iterator[tuple[Node, Node, Node]]:
    return zip(nodes, nodes[1:], nodes[2:], strict=False)


def _word(node: Node) -> str:
    return "crate" if _text(node) == "$crate" else _text(node)


def _text(node: Node) -> str:
    return node.text.decode().removeprefix("r#")


def _line(node: Node) -> int:
    return node.start_point[0] + 1
