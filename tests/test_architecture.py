"""The crates are as the map in docs/architecture.md draws them."""

import re

import import_cycles
from support.manual import ROOT, table_rows

MANIFESTS = {path.parent.name: path.read_text() for path in ROOT.glob("crates/*/Cargo.toml")}


def dependencies(manifest: str) -> set[str]:
    return set(re.findall(r"^(?:ferl-)?([\w-]+)(?:\.workspace)? =", manifest, re.M))


def linked_by(crate: str) -> set[str]:
    """Directly or through other crates, and without what only its tests use."""
    direct = dependencies(MANIFESTS[crate].partition("[dev-dependencies]")[0])
    return direct.union(*map(linked_by, direct & MANIFESTS.keys()))


def test_the_map_has_every_crate_above_those_that_it_depends_on():
    order = [
        name for cell, *_ in table_rows("architecture") if (name := cell.strip("`")) in MANIFESTS
    ]
    assert sorted(order) == sorted(MANIFESTS)
    for place, crate in enumerate(order):
        assert dependencies(MANIFESTS[crate]) & MANIFESTS.keys() <= set(order[place:]), crate


def test_no_crate_links_what_the_map_keeps_from_it():
    rows = [row for row in table_rows("architecture") if row[0].startswith("No ")]
    assert rows
    for unwanted, crates in rows:
        names = set(re.findall(r"`(\w+)`", unwanted))
        assert names <= linked_by("bindings")
        for crate in re.findall(r"`(\w+)`", crates):
            assert not names & linked_by(crate), crate


def test_a_cycle_is_seen_through_re_exports_and_not_in_tests_text_or_children(tmp_path):
    files = {
        "lib.rs": "mod a; mod b; mod c; mod d; pub use a::*; pub use b::{inner::B as Renamed};",
        "a.rs": "pub struct A; fn f<'a>(_: &'a str, _: char) { '\"'; crate::Renamed::new(); }",
        "b/mod.rs": "pub mod inner; use inner::B; pub struct Parent; use crate::c::{self, C};",
        "b/inner.rs": "use super::Parent;\nuse super::super::*; pub struct B(A);",
        "c.rs": """pub struct C; // crate::A
            const TEXT: [&str; 2] = ["crate::A", r#"" crate::A"#];
            #[cfg(test)] fn helper<T, U>(_: crate::A) {}
            #[cfg(test)] mod tests { use crate::A; }""",
        "d.rs": "use crate::A;",
    }
    (tmp_path / "b").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert import_cycles.cycles(tmp_path) == [
        {("a", "b"): ["a.rs:1 crate::Renamed::new"], ("b", "a"): ["b/inner.rs:2 A"]}
    ]


def test_no_crate_has_an_import_cycle():
    found = import_cycles.report([])
    assert not found, f"\n{found}"
