"""The process behind a `Build`. It reads a case on each line, and answers with an error or null."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import ferl
from support.cluster import LOOPBACK, Namespace, loopback_head


def run(commands: list[list[str]]) -> str | None:
    for number, command in enumerate(commands):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = ferl.cli(command)
        if status:
            return f"ferl {command[0]} ended with status {status}\n{err.getvalue()[-2000:]}"
        if "--dry-run" in command:
            Path(f"settings-{number}.yaml").write_text(out.getvalue())
            Path(f"plan-{number}.txt").write_text(err.getvalue())
        elif command[0] == "eval":
            Path(f"eval-{number}.json").write_text(out.getvalue())
    return None


def join_new_cluster(stack: contextlib.ExitStack) -> None:
    """As the fixtures of tests/cluster do: one node, in a network of its own if that is allowed."""
    with contextlib.suppress(OSError):
        stack.enter_context(Namespace().entered())
    node, address = loopback_head()
    stack.enter_context(node)
    os.environ.update(LOOPBACK, RAY_ADDRESS=address)


def main() -> None:
    assert Path(ferl.__file__).parent.parent == Path(sys.argv[1]), f"imported {ferl.__file__}"
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.pop("RAY_ADDRESS", None)
    with contextlib.ExitStack() as stack:
        for request in map(json.loads, sys.stdin):
            if request["needs_ray"] and "RAY_ADDRESS" not in os.environ:
                join_new_cluster(stack)
            os.chdir(request["folder"])
            print(json.dumps(run(request["commands"])), file=replies, flush=True)


if __name__ == "__main__":
    main()
