"""The manual's examples run, and what it names is there. support/reader.py says how each runs."""

import ast
import csv
import json
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import yaml

from support import reader
from support.manual import PAGES, ROOT, blocks, prose, table_rows

BLOCKS = [block for page in PAGES for block in blocks(page)]
RUST = {path: path.read_text() for path in ROOT.glob("crates/*/src/**/*.rs")}


def assert_is_quoted_from_the_source(text: str) -> None:
    source = " ".join("".join(RUST.values()).split())
    for passage in text.split("// ...\n"):
        assert " ".join(passage.split()) in source


PARSERS = {
    "sh": lambda text: subprocess.run(["bash", "-n"], input=text, text=True, check=True),
    "python": ast.parse,
    "yaml": yaml.safe_load,
    "json": json.loads,
    "jsonl": lambda text: [json.loads(line) for line in text.splitlines()],
    "csv": lambda text: list(csv.reader(text.splitlines(), strict=True)),
    "rust": assert_is_quoted_from_the_source,
    "text": str,
}


@pytest.fixture(scope="session")
def project(tmp_path_factory) -> Path:
    return reader.write_project(tmp_path_factory.mktemp("project"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if reader.has_examples(page) and not reader.starts_ray(page)]
)
def test_the_examples_run(page, project, tmp_path):
    with reader.Reader(project, tmp_path / "home") as newcomer:
        newcomer.follow(page)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.place)
def test_each_block_is_of_a_known_kind_and_parses(block):
    assert block.language in PARSERS, f"give the fence a language: {', '.join(PARSERS)}"
    PARSERS[block.language](block.text)


@pytest.mark.parametrize("page", PAGES)
def test_each_file_that_a_page_shows_is_used_by_a_later_block(page):
    run = list(filter(reader.is_run, blocks(page)))
    for number, block in enumerate(run, 1):
        if block.file:
            name = rf"\b{Path(block.file).stem}(\.\w| import)"
            assert any(re.search(name, later.text) for later in run[number:]), block.place


def test_what_is_not_run_is_in_the_manual_and_names_real_targets_and_scripts():
    commands = [command for block in BLOCKS for command in block.commands]
    for start in reader.COMMANDS_NOT_RUN:
        assert any(command.startswith(start) for command in commands), start
    for mark in reader.BLOCKS_NOT_RUN:
        assert sum(mark in block.text for block in BLOCKS) == 1, mark

    text = "".join(path.read_text() for path in PAGES.values())
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M)) <= set(targets)
    for script in re.findall(r"\.venv/bin/python (\S+\.py)", text):
        assert (ROOT / script).is_file(), script


def anchors(path: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    path = PAGES[page]
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(path)):
        target = path.parent / (file or path.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    for name in re.findall(r"`(\w+/src/[\w/.]+)`", prose(path)):
        assert (ROOT / "crates" / name).exists(), name
    # The page on verl names verl's files.
    for name in re.findall(r"`((?:benchmarks|crates|examples|python|tests)/[\w/.]+)`", prose(path)):
        assert page == "verl" or (ROOT / name).exists(), name


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(\w+)\.md\)", prose(PAGES["README"]), re.M)
    assert {*listed, "README"} == set(PAGES)


def test_each_message_that_troubleshooting_explains_is_in_the_source():
    # Without their tests, and with strings that go on over several lines joined.
    product = [
        re.sub(r"\\\n\s*", "", text.partition("#[cfg(test)]\nmod tests {")[0])
        for path, text in RUST.items()
        if "tests" not in (path.stem, path.parent.name)
    ]
    others = [*ROOT.glob("python/**/*.py"), ROOT / "Makefile"]
    product += [re.sub(r'"\n\s*f?"', "", path.read_text()) for path in others]
    source, gone = "\n".join(product), []
    for cell, _ in table_rows("troubleshooting"):
        parts = cell.strip("`").split("…")
        if not re.search(r"`?\{.*?\}`?".join(map(re.escape, parts)), source):
            gone.append(cell)
    assert not gone


def test_each_known_fault_names_tests_that_exist():
    python = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    tests = Counter(re.findall(r"^def (test_\w+)", python, re.M))
    tests.update(re.findall(r"#\[test\]\s+fn (\w+)", "".join(RUST.values())))
    for fault, _, cell in table_rows("faults"):
        counts = {name: tests[name] for name in re.findall(r"`(\w+)`", cell)}
        assert set(counts.values()) == {1}, f"{fault}: {counts}"
