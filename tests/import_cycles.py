"""Lists the import cycles among the modules of each crate, or of the crates that are named.

A module counts together with all that it contains, so a cycle is one among siblings. A parent and
its own children may use each other. A name leads to the module that defines it, through any
re-export. Test code is left out. The exit status is 1 if there is a cycle.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

CRATES = Path(__file__).resolve().parents[1] / "crates"
# Comments, strings and characters match without a group.
TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(?P<hashes>\#*)".*?"(?P=hashes)|"(?:\\.|[^"\\])*"
    |'(?:\\.[^']*|[^'\\])'|(?P<code>::|\w+|\S)""",
    re.S | re.X,
)
CFG_TEST = ["#", "[", "cfg", "(", "test", ")", "]"]
DEFINING = {"const", "enum", "fn", "static", "struct", "trait", "type"}
OPENING, CLOSING = set("([{"), set(")]}")

Names = tuple[str, ...]


class Tokens:
    def __init__(self, file: Path) -> None:
        self.file, self._text, self._next = file, file.read_text(), 0
        self._matches = [match for match in TOKEN.finditer(self._text) if match["code"]]

    def peek(self, ahead: int = 0) -> str:
        index = self._next + ahead
        return self._matches[index]["code"] if index < len(self._matches) else ""

    def take(self) -> str:
        self._next += 1
        return self.peek(-1)

    def accept(self, *tokens: str) -> bool:
        if found := all(self.peek(ahead) == token for ahead, token in enumerate(tokens)):
            self._next += len(tokens)
        return found

    def place(self) -> tuple[Path, int]:
        """The file and offset of the token that was taken last."""
        return self.file, self._matches[self._next - 1].start()

    def skip_item(self) -> None:
        """Or a field or a variant, which ends with a comma."""
        ends, depth = {";", "}", ","}, 0
        while depth or self.peek() not in CLOSING:
            token = self.take()
            depth += (token in OPENING) - (token in CLOSING)
            if token in DEFINING | {"impl"}:
                ends.discard(",")
            if not depth and token in ends:
                return


@dataclass(eq=False)
class Module:
    path: Names
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    imported: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    # Each path that the code spells, with the file and offset of its first use.
    mentioned: dict[Names, tuple[Path, int]] = field(default_factory=dict)

    def read(self, tokens: Tokens, folder: Path) -> None:
        """Reads to the end of the module. `folder` has its children's files."""
        depth = 0
        while depth >= 0 and tokens.peek():
            if tokens.accept(*CFG_TEST):
                tokens.skip_item()
            elif tokens.accept("mod"):
                self.read_child(tokens, folder)
            elif tokens.peek(1) != "<" and tokens.accept("use"):
                self.read_use(tokens, ())
            elif tokens.peek().isidentifier():
                self.read_path(tokens, is_top_level=depth == 0)
            else:
                token = tokens.take()
                depth += (token == "{") - (token == "}")

    def read_child(self, tokens: Tokens, folder: Path) -> None:
        name = tokens.take()
        child = self.children[name] = Module((*self.path, name), self)
        if tokens.take() == ";":
            file = folder / f"{name}.rs"
            tokens = Tokens(file if file.exists() else folder / name / "mod.rs")
        child.read(tokens, folder / name)

    def read_use(self, tokens: Tokens, prefix: Names) -> None:
        if tokens.accept("{"):
            while not tokens.accept("}"):
                self.read_use(tokens, prefix)
                tokens.accept(",")
            return
        tokens.accept("::")
        name = tokens.take()
        path = prefix if prefix and name in ("self", "*") else (*prefix, name)
        if tokens.accept("::"):
            return self.read_use(tokens, path)
        self.mentioned.setdefault(path, tokens.place())
        if name == "*":
            self.globs.append(path)
        else:
            self.imported[tokens.take() if tokens.accept("as") else path[-1]] = path

    def read_path(self, tokens: Tokens, is_top_level: bool) -> None:
        before, path = tokens.peek(-1), (tokens.take(),)
        while tokens.peek(1).isidentifier() and tokens.accept("::"):
            path += (tokens.take(),)
        if before in DEFINING and is_top_level:
            self.defined.add(path[0])
        # A lone lower-case name may be a variable or a field, unless it is called.
        elif len(path) > 1 or path[0][0].isupper() or (before != "." and tokens.peek() == "("):
            self.mentioned.setdefault(path, tokens.place())

    def resolve(self, path: Names, visiting: frozenset = frozenset()) -> "Module | None":
        """The module that `path` is, or that defines it. `None` if it is not of this crate."""
        if not path:
            return self
        if (self, path[0]) in visiting:
            return None
        name, rest, visiting = path[0], path[1:], visiting | {(self, path[0])}
        if name == "crate":
            return self.parent.resolve(path) if self.parent else self.resolve(rest, visiting)
        if module := {"self": self, "super": self.parent, **self.children}.get(name):
            return module.resolve(rest, frozenset(it for it in visiting if it[1] != name))
        if name in self.defined:
            return self
        if name in self.imported:
            return self.resolve(self.imported[name] + rest, visiting)
        sources = (self.resolve(glob, visiting) for glob in self.globs)
        return next(filter(None, (it.resolve(path, visiting) for it in sources if it)), None)

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def sibling_edges(source: Path) -> dict[tuple[str, str], list[str]]:
    """For each module that uses a sibling, where and by which names."""
    root = Module((), None)
    root.read(Tokens(source / "lib.rs"), source)
    edges = defaultdict(list)
    for user in root.walk():
        for path, (file, offset) in user.mentioned.items():
            owner = user.resolve(path) or user
            pairs = enumerate(zip(user.path, owner.path, strict=False), 1)
            if length := next((length for length, (one, other) in pairs if one != other), 0):
                line = file.read_text().count("\n", 0, offset) + 1
                edge = "::".join(user.path[:length]), "::".join(owner.path[:length])
                if len(path) > 1 or path[0] not in user.imported:
                    edges[edge].append(f"{file.relative_to(source)}:{line} {'::'.join(path)}")
    return edges


def cycles(source: Path) -> list[dict[tuple[str, str], list[str]]]:
    """The edges within each set of siblings that all lead to each other."""
    edges = sibling_edges(source)
    reach = defaultdict(set)
    for user, owner in edges:
        reach[user].add(owner)
    for middle in list(reach):
        for reached in reach.values():
            if middle in reached:
                reached |= reach[middle]
    found = defaultdict(dict)
    for (user, owner), uses in sorted(edges.items()):
        if user in reach[owner]:
            found[min(it for it in reach[user] if user in reach[it])][user, owner] = uses
    return list(found.values())


def report(crates: list[str]) -> str:
    lines = []
    for crate in crates or sorted(path.name for path in CRATES.iterdir()):
        for cycle in cycles(CRATES / crate / "src"):
            lines.append(f"{crate}: a cycle among {', '.join(sorted({it for it, _ in cycle}))}")
            for (user, owner), uses in cycle.items():
                more = f", and {len(uses) - 3} more" if len(uses) > 3 else ""
                lines.append(f"  {user} -> {owner}: {', '.join(uses[:3])}{more}")
    return "\n".join(lines)


if __name__ == "__main__":
    found = report(sys.argv[1:])
    print(found or "no cycles")
    sys.exit(bool(found))
