"""Turns rustdoc's pages for `reknit-worker` into Rust that uses each item as a dependent may, and so must compile."""

import html
import re
import subprocess

_HEADER = """\
//! Every documented item of this release's `reknit-worker`. Written by `tests/release/rust_items.py`.
#![allow(dead_code, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Debug, Display};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::{any::Any, hash::Hash, net::IpAddr, process::ExitCode, str::FromStr, sync::Arc, time::Duration};

use bytemuck::Pod;
use half::{bf16, f16};
use reknit_worker as r;
use serde::{Deserialize, Serialize};
"""
#: What a dependent cannot name or rely on, and what the tests' crate does not depend on.
_UNNAMED = re.compile(r"\b(DeviceBuffer|WorkerId|Dismissal|Backend|Drop|StructuralPartialEq|Complex)\b")
_CLASHING = {"core::result::Result": "std::result::Result", "core::error::Error": "std::error::Error"}


def _code(markup):
    """The Rust in `markup`, with paths for the crate's own names."""

    def path(link):
        if own := re.search(r'href="\w+\.(\w+)\.html"', link[0]):
            return f"r::{own[1]}"
        title = re.search(r'title="\w+ ([\w:]+)"', link[0])
        return _CLASHING.get(title and title[1], link[1])

    markup = re.sub(r"<summary.*?</summary>", "", markup).replace('<div class="where">', " ")
    text = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"<a [^>]*>(.*?)</a>", path, markup)))
    return re.sub(r"\( |,? (?=\))", lambda found: found[0][0] * (found[0] == "( "), " ".join(text.split()))


def _split(text):
    """At the commas that are in no brackets."""
    parts, depth = [""], 0
    for token in re.findall(r"->|.", text):
        depth += (token in "<([{") - (token in ">)]}")
        parts[-1:] = [parts[-1], ""] if token == "," and not depth else [parts[-1] + token]
    return [part.strip() for part in parts if part.strip()]


def _bracketed(text, opening):
    """What is in the brackets at the start of `text`, and the rest."""
    depth = 0
    for token in re.finditer(r"->|.", text if text.startswith(opening) else ""):
        if not (depth := depth + (token[0] in "<([{") - (token[0] in ">)]}")):
            return text[1 : token.start()], text[token.end() :].strip()
    return "", text.strip()


def _function(generics, parameters, rest, body):
    generics = ", ".join(sorted(generics, key=lambda name: not name.startswith("'")))
    return f"const _: () = {{ fn used<{generics}>({', '.join(parameters)}) {rest} {{ {body} }} }};".replace("<>", "")


def _call(declaration, owner=None, outer=()):
    name, rest = re.search(r"fn (\w+)(.*)", declaration).groups()
    generics, rest = _bracketed(rest, "<")
    parameters, rest = _bracketed(rest, "(")
    generics, parameters = [*outer, *_split(generics)], _split(parameters)
    callee = f"<{owner}>::{name}" if owner else f"r::{name}"
    if parameters and (receiver := re.fullmatch(r"(&?)(mut )?self", parameters[0])):
        callee, parameters[0] = f"this.{name}", f"this: {owner}"
        if receiver[1]:
            generics, parameters[0] = ["'s", *generics], f"this: &'s {receiver[2] or ''}{owner}"
            rest = re.sub(r"&(?!')", "&'s ", rest).replace("'_", "'s")
    call = f"{callee}({', '.join(one.split(':')[0] for one in parameters if not one.startswith('this:'))})"
    call = f"unsafe {{ {call} }}" if "unsafe fn" in declaration else call
    return _function(generics, parameters, _UNNAMED.sub("impl Sized", rest), call)


def _data(kind, name, declaration):
    """Reads each public field, and makes each variant, and each struct that a dependent can make."""
    generics, rest = _bracketed(declaration.split(f"{kind} {name}", 1)[1], "<")
    own, generics = f"r::{name}<{generics}>", _split(generics)
    parts = _split(re.sub(r"/\*.*?\*/", "", rest.rstrip(";"))[1:-1])

    def make(path, fields):
        fields = [field.removeprefix("pub ") for field in fields]
        pairs = [field.split(": ", 1) if ": " in field else (str(at), field) for at, field in enumerate(fields)]
        values = ", ".join(f"{field}: _{field}" for field, _ in pairs)
        return _function(generics, [f"_{field}: {of}" for field, of in pairs], f"-> {own}", f"{path} {{ {values} }}")

    yield _function(generics, [f"_: {own}"], "", "")
    for part in parts:
        if kind == "enum":
            variant, fields = re.fullmatch(r"(\w+) ?(.*)", part).groups()
            yield make(f"r::{name}::{variant}", _split(fields[1:-1]))
        elif field := re.fullmatch(r"pub (\w+): (.*)", part):
            yield _function(generics, [f"this: {own}"], f"-> {field[2]}", f"this.{field[1]}")
    if kind == "struct" and "private fields" not in declaration and "non_exhaustive" not in declaration:
        yield make(f"r::{name}", parts)


def _trait(name, declaration):
    """Implements it with the required methods alone, and with all."""
    methods = re.findall(r"(fn .*?)(;| \{ \.\.\. \})", declaration)
    for chosen in [[one for one in methods if one[1] == ";"], methods] if methods else []:
        bodies = " ".join(re.sub(r"\b(\w+): ", r"_\1: ", method) + " { unimplemented!() }" for method, _ in chosen)
        yield f"const _: () = {{ struct Own; impl r::{name} for Own {{ {bodies} }} }};"
    for constant, of in re.findall(r"const (\w+): (.*?);", declaration):
        yield _function([f"T: r::{name}"], [], f"-> {of}", f"T::{constant}")


def _page(path):
    kind, name, _ = path.name.split(".")
    page = re.split(r'id="(?:synthetic-implementations|deref-methods)', path.read_text())[0]
    declaration = _code(re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S)[1])
    if kind == "fn":
        yield _call(declaration)
    elif kind == "type":
        generics, rest = _bracketed(declaration.split(name, 1)[1], "<")
        names = [one.split(" =")[0] for one in _split(generics)]
        yield _function(names, [f"this: r::{name}<{', '.join(names)}>"], f"-> {rest[2:-1]}", "this")
        return
    else:
        yield from _trait(name, declaration) if kind == "trait" else _data(kind, name, declaration)
    owner, generics = None, ""
    for header in (_code(found) for found in re.findall(r'<h[34] class="code-header">(.*?)</h[34]>', page, re.S)):
        if header.startswith("impl"):
            generics, owner = _bracketed(header.removeprefix("impl"), "<")
            if found := re.fullmatch(r"(.*) for (.*?)( where .*)?", re.sub(r"&(?!')", "&'static ", owner)):
                trait, of, bounds = (part.replace("'_", "'static") for part in found.groups(""))
                yield _function(_split(generics), [f"this: {of}"], f"-> impl {trait}{bounds}", "this")
        elif header.startswith("pub const "):
            constant, of = re.match(r"pub const (\w+): ([^=]*)", header).groups()
            yield f"const _: {of.strip()} = <{owner}>::{constant};"
        elif header.startswith("pub "):
            yield _call(header, owner, _split(generics))


def write(source, target):
    # Without the second crate's pages, links to its types would be missing.
    build = ["cargo", "doc", "--locked", "--no-deps", "--target-dir=target", "-preknit-worker", "-preknit-collectives"]
    subprocess.run(build, cwd=source, check=True)
    pages = sorted((source / "target/doc/reknit_worker").glob("*.*.html"))
    lines = dict.fromkeys(line for page in pages for line in _page(page) if not _UNNAMED.search(line))
    target.write_text(_HEADER + "\n" + "".join(f"{line}\n" for line in lines))
