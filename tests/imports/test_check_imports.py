"""scripts/check-imports, on small trees."""

import pytest

from import_check.command import main

MANIFEST = '[package]\nname = "my-{}"\n[dependencies]\nactix-web = "4"\ntokio = "1"\n'
HEADER = "## Modules\n\n| module | what it is for | may import | must never know |\n| --- | --- | --- | --- |\n"


@pytest.fixture
def check(tmp_path, capsys):
    """Gives what the check prints. A row is its cells without the second, and by default each crate is one row."""

    def run(files, rows=None, arguments=()):
        crates = sorted({name.split("/")[0] for name in files if name.endswith(".rs")})
        if rows is None:
            rows = [(f"`{top}`", "", "") for top in {"/".join(name.split("/")[:2]) for name in files}]
        files = {
            "Cargo.toml": f"[workspace]\nmembers = {crates}",
            "docs/architecture.md": HEADER + "".join("| {} | a job | {} | {} |\n".format(*row) for row in rows),
            **{f"{crate}/Cargo.toml": MANIFEST.format(crate) for crate in crates},
            **files,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        status = main(["--root", str(tmp_path), *arguments])
        printed = capsys.readouterr().out
        assert status == (1 if printed else 0)
        return printed

    return run


def crate(name="c", **files):
    return {f"{name}/src/{file.replace('__', '/')}.rs": text for file, text in files.items()}


def package(init="", **files):
    paths = {file.replace("__", "/").replace("/init", "/__init__"): text for file, text in files.items()}
    return {f"python/reknit/{path}.py": text for path, text in {"__init__": init, **paths}.items()}


def rust_pair(b):
    """`a` imports `b`, so any import of `a` by `b` is a circle."""
    return crate(
        lib="#[macro_use] mod a; mod b; mod via; pub use a::{A, Made, run as go}; pub use a::inner::*;",
        a="use crate::b::B; pub struct A; pub fn run() {} pub trait T {} make!(Made);"
        "macro_rules! shout { () => {} } pub mod inner { pub struct Inner; make!(MadeInside); }",
        b=b + "\npub struct B;",
        via="pub use crate::a::*; pub use crate::a as same;",
    )


@pytest.mark.parametrize(
    "code",
    [
        "use crate::a::A;",
        "use crate::A;",
        "use crate::Made;",
        "use crate::MadeInside;",
        "use crate::Inner;",
        "use crate::{a::{self as x}}; fn f() { x::run() }",
        "use crate::{via::{A as Other}};",
        "use crate::a::T as _;",
        "use super::*;",
        "use super::via::*;",
        "use crate as root; type X = root::A;",
        "extern crate self as me; type X = me::A;",
        "pub use crate::A; fn f(_: A) {}",
        "fn f() { crate::go() }",
        "fn f() { use crate::a; a::run() }",
        "fn f() { self::super::via::same::run() }",
        "fn f() { Vec::<crate::A>::new(); }",
        "fn f() { <u8 as crate::a::T>::g(); }",
        "fn f(x: u8) { let crate::A = x; }",
        "impl crate::a::T for u8 {}",
        "mod deep { fn f() { super::super::a::run() } }",
        'fn f() { println!("{:?}", [crate::A]); }',
        "fn f() { wrap! { use crate::{a::{A}}; } }",
        "macro_rules! m { ($($x:expr),*) => { $($crate::a::run($x);)* } }",
        "fn f() { shout!() }",
        '#[derive(Serialize)] struct S(#[serde(with = "crate::a")] u8);',
        "#[cfg(not(test))] use crate::A;",
        "#[cfg(any(test, unix))] use crate::A;",
        "#[cfg(test)] fn t() {} use crate::A;",
    ],
)
def test_each_way_to_import_in_rust_closes_a_circle(check, code):
    printed = check(rust_pair("\n" + code))
    assert "import circle: c/src/a -> c/src/b -> c/src/a\n" in printed
    assert "c/src/a.rs:1 imports crate::b::B from c/src/b.rs" in printed
    assert "c/src/b.rs:2 imports" in printed


@pytest.mark.parametrize(
    "code",
    [
        "pub use crate::A;",
        "/// [`crate::A`]\n// use crate::A;",
        'const TEXT: &str = "crate::A";',
        "#[cfg(test)]\n/// Tests.\nmod tests { use crate::A; }",
        "impl B { #[cfg(test)] fn f() { crate::go() } }",
        "pub(in crate::a) fn f() {}",
        "mod a { pub struct A; } use a::A;",
    ],
)
def test_what_is_no_import_in_rust(check, code):
    assert check(rust_pair(code)) == ""


def test_a_circle_of_three_files(check):
    files = crate(lib="mod a; mod b; mod c;", a="use crate::b::X;", b="use crate::c::X;", c="use crate::a::X;")
    assert check({name: text.replace("X;", "X as Y; pub struct X;") for name, text in files.items()}).splitlines() == [
        "import circle: c/src/a -> c/src/b -> c/src/c -> c/src/a",
        "    c/src/a.rs:1 imports crate::b::X from c/src/b.rs",
        "    c/src/b.rs:1 imports crate::c::X from c/src/c.rs",
        "    c/src/c.rs:1 imports crate::a::X from c/src/a.rs",
    ]


@pytest.mark.parametrize("parent", ["d__mod", "d"])
def test_a_child_may_import_its_parent_only_if_the_parent_does_not_use_it(check, parent):
    def tree(use):
        return crate(lib="mod d;", d__x="use super::D; pub struct X;", **{parent: f"mod x; pub struct D; {use}"})

    assert check(tree("pub use x::X;")) == ""
    assert "import circle" in check(tree("use x::X;"))


def test_folders_must_not_import_each_other_even_if_no_files_do(check):
    files = crate(
        lib="mod p; mod q;",
        p__mod="pub mod high; pub mod low;",
        p__high="use crate::q::Q;",
        p__low="pub struct Low;",
        q__mod="use crate::p::low::Low; pub struct Q;",
    )
    assert check(files).startswith("import circle: c/src/p -> c/src/q -> c/src/p\n")


def test_binaries_and_moved_modules_are_read(check):
    files = crate(bin__x__main='#[path = "z.rs"] mod y; fn main() { y::f() }', bin__x__z="pub fn f() { crate::main() }")
    assert check(files).startswith("import circle: c/src/bin/x/main -> c/src/bin/x/z")


def test_a_file_that_cannot_be_checked_fails(check):
    printed = check(crate(lib='include!("a.rs"); mod b; #[cfg(test)] mod t;', a="", b="fn (", t="use crate::b::*;"))
    assert printed.splitlines() == [
        "c/src/b.rs:1: this file cannot be parsed",
        "c/src/a.rs:1: no `mod` leads to this file, so its imports cannot be checked",
    ]


@pytest.mark.parametrize(
    ("struct", "code", "fails"),
    [
        ("{ x: u8 }", "impl crate::S {}", True),
        ("{ pub x: u8, pub(crate) y: u8 }", "use crate::S as R; impl R {}", True),
        ("<T>(pub T, u8);", "impl<T> crate::a::S<T> {}", True),
        ("{ pub(super) x: u8 }", "type R = crate::S; impl R {}", True),
        ("{ x: u8 }", "impl Clone for crate::S {}", False),
        ("{ x: u8 }", "#[cfg(test)] impl crate::S {}", False),
        ("{ x: u8 }", "struct S(u8); impl S {}", False),
        ("{ pub x: u8 }", "impl crate::S {}", False),
        ("(pub u8);", "impl crate::S {}", False),
    ],
)
def test_a_struct_with_private_fields_has_its_methods_in_its_own_file(check, struct, code, fails):
    printed = check(crate(lib="mod a; mod b; pub use a::S;", a=f"pub struct S {struct}", b=code))
    assert ("belongs in c/src/a.rs" in printed) if fails else printed == ""


def python_pair(b):
    init = "from reknit.a import A\nfrom reknit.b import B\n__all__ = ['A', 'B']"
    return package(init, a="from reknit.b import B\nclass A: ...", b=b + "\nclass B: ...")


@pytest.mark.parametrize(
    "code",
    [
        "import reknit.a",
        "import reknit.a as x",
        "import reknit\nreknit.A()",
        "from reknit import a",
        "from reknit import A",
        "from reknit import *",
        "from . import a as x",
        "from .a import *",
        "def f():\n    from .a import A",
        "if TYPE_CHECKING:\n    from reknit.a import A",
        "importlib.import_module('reknit.a')",
        "from importlib import import_module as load\nload('.a', __package__)",
        "__import__('reknit.a')",
    ],
)
def test_each_way_to_import_in_python_closes_a_circle(check, code):
    assert "import circle: python/reknit/a -> python/reknit/b -> python/reknit/a\n" in check(python_pair(code))


def test_a_package_that_passes_names_on_makes_no_circle_until_it_uses_them(check):
    init = "from reknit.a import A\nLIMIT = 1\n"
    assert check(package(init, a="from reknit import LIMIT\nclass A: ...")) == ""
    assert "import circle" in check(package(init + "A()", a="from reknit import LIMIT\nclass A: ..."))


LAYERS = crate(
    lib="mod top; mod middle; mod low; pub use low::Low;",
    top="use crate::{Low, middle::Middle};",
    middle__mod="pub struct Middle;",
    low="pub struct Low;",
)


def layers(top=("`middle`", ""), middle=("`low`", ""), low=("", ""), mark=""):
    return [("`c/src`", "", ""), ("`c/src/top`", *top), ("`c/src/middle`", *middle), (f"`c/src/low` {mark}", *low)]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        (layers(), ""),
        (layers(middle=("", "")), "top.rs:1 imports crate::Low from c/src/low.rs, but c/src/top may not import"),
        (layers(top=("`middle`", "anything `low`")), "but c/src/top must never know c/src/low"),
        (layers(mark="(restricted)"), "c/src/low is restricted, and c/src/top does not list it"),
        (layers(mark="(restricted)", top=("`middle`, `c/src/low`", "")), ""),
        (layers(low=("`top`", "")), "the map has a circle"),
        (layers(low=("`lower`", "")), "`lower` does not name one other row"),
        (layers(low=("", "`tokyo`")), "`tokyo` names neither one other row nor a library"),
        (layers()[1:], "has no row for these files of c/src: lib.rs"),
        ([*layers(), ("`c/src/gone`", "", "")], "no source file belongs to c/src/gone"),
    ],
)
def test_the_map(check, rows, complaint):
    printed = check(LAYERS, rows)
    assert (complaint in printed and printed.count("\n") == 1) if complaint else printed == ""


def test_a_document_without_the_table_fails(check):
    assert '"## Modules" must have one table' in check(LAYERS | {"docs/architecture.md": "## Modules\n"})


def test_a_path_into_another_crate_names_all_the_rows_under_it(check):
    files = LAYERS | crate("d", lib="use my_c::Low;")
    assert check(files, [*layers(), ("`d/src`", "`c/src`", "")]) == ""
    assert "d/src may not import c/src/low" in check(files, [*layers(), ("`d/src`", "", "")])


@pytest.mark.parametrize(
    ("code", "fails"),
    [
        ("use std::net::TcpStream;", True),
        ("use std::{io, net};", True),
        ("use std::*;", True),
        ("use core::net::IpAddr;", True),
        ("use std as s; fn f(_: s::net::TcpStream) {}", True),
        ("fn f() { m!(::std::net::TcpStream) }", True),
        ("use crate::a::TcpStream;", True),
        ("#[actix_web::main] fn f() {}", True),
        ("use std::io::*; use tokio::net::TcpStream;", False),
    ],
)
def test_a_forbidden_library_in_rust(check, code, fails):
    files = crate(lib="mod a; mod b;", a="pub use std::net::TcpStream;", b=code)
    printed = check(files, [("`c/src`", "", ""), ("`c/src/b`", "`src`", "sockets (`std::net`), `actix-web`")])
    assert ("but c/src/b must never know" in printed) if fails else printed == ""


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("from reknit.low import Low", ""),
        ("def f():\n    import torch.nn", "must never know torch"),
        ("import importlib\nimportlib.import_module('torch')", "must never know torch"),
        ("from reknit import _native", "is restricted"),
        ("from reknit.low import Handle", "is restricted"),
        ("from reknit import low\nlow.Handle", "is restricted"),
    ],
)
def test_the_map_in_python(check, code, complaint):
    files = package(top=code, low__init="from reknit._native import Handle\nclass Low: ...")
    rows = [
        ("`python/reknit`", "", ""),
        ("`python/reknit/_native` (restricted)", "", ""),
        ("`python/reknit/low`", "`_native`", ""),
        ("`python/reknit/top`", "`low`", "" if complaint != "must never know torch" else "`torch`"),
    ]
    printed = check(files | {"python/reknit/_native.pyi": "class Handle: ..."}, rows)
    assert complaint in printed if complaint else printed == ""


def test_paths_limit_the_report_and_circles_need_no_rows(check):
    files = rust_pair("use crate::A;") | crate("d", lib="")
    rows = [("`d/src`", "", "")]
    assert check(files, rows, ["d"]) == ""
    assert "import circle" in check(files, rows, ["c/src/b.rs"])
