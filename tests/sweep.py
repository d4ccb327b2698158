"""Tries every causal language model of transformers in ferl, and writes the manual's table.

    make sweep                        all of them, and then docs/families.md
    make sweep ARGS="gpt2 bloom"      these, whose rows are written anew
    make sweep ARGS=--refused         those that the table does not list as matching

It exits with status 1 if ferl accepts a family and then disagrees with transformers.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from multiprocessing.connection import wait

from support import sweep
from support.sweep import table


def _child(model_type: str, gigabytes: int, results) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30, gigabytes << 30))
    results.send(sweep.try_family(model_type))


def outcomes(model_types: list[str], jobs: int, seconds: int, gigabytes: int):
    """Each family's outcome as it comes, from a process of its own that forks from this one."""
    context, waiting, running = multiprocessing.get_context("fork"), list(model_types), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name, (results, sender) = waiting.pop(0), context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(name, gigabytes, sender))
            child.start()
            sender.close()
            running[results] = name, child, time.monotonic()
        ready = wait(list(running), timeout=1)
        for results, (name, child, start) in list(running.items()):
            took = time.monotonic() - start
            if results not in ready and took < seconds:
                continue
            outcome = sweep.Outcome(sweep.FAILED, f"it took more than {seconds} s")
            try:
                outcome = results.recv() if results in ready else outcome
            except EOFError:
                outcome = sweep.Outcome(sweep.FAILED, "its process died")
            child.kill()
            child.join()
            del running[results]
            yield name, outcome, took


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--refused", action="store_true", help="skip the families that match")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument("--seconds", type=int, default=120, help="the most for one family")
    parser.add_argument("--gigabytes", type=int, default=6, help="the most for one family")
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types) - set(sweep.MODEL_TYPES):
        parser.error(f"transformers has no causal language model for {', '.join(sorted(unknown))}")

    matching = {name for name, row in table.read().items() if row.result in sweep.MATCHING}
    chosen = arguments.model_types or sweep.MODEL_TYPES
    chosen = [name for name in chosen if not (arguments.refused and name in matching)]
    sweep.prepare_to_fork()
    is_bad = False
    for name, row, took in outcomes(chosen, arguments.jobs, arguments.seconds, arguments.gigabytes):
        print(f"{name:26} {took:5.1f} s  {row.result:12} {row.note}", flush=True)
        rows = table.read() | {name: row}
        table.write({name: rows[name] for name in sweep.MODEL_TYPES if name in rows})
        is_bad |= row.result in (sweep.WRONG, sweep.FAILED)
    return int(is_bad)


if __name__ == "__main__":
    sys.exit(main())
