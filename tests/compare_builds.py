"""Runs the same commands on two builds of ferl, and compares all that they leave, bit for bit.

A build is a commit, a wheel, or a folder that holds a `ferl` package. Both get this process's
environment. The exit status is 1 if anything differs or a command fails.
"""

import argparse
import fnmatch
import statistics
import sys
import tempfile
import time
from pathlib import Path

from support.comparison.builds import ROOT, Build, CommandFailed, package_folder
from support.comparison.cases import CASES, SPEED, write_inputs
from support.comparison.differences import differences
from support.runs import Run

LINES_PER_CASE = 30


def compare_case(name: str, old: Build, new: Build) -> list[str]:
    try:
        return list(differences(old.run(name, CASES[name]), new.run(name, CASES[name])))
    except CommandFailed as failure:
        return str(failure).splitlines()


def step_time_ratio(old: Build, new: Build, rounds: int) -> str:
    """The builds take turns, in changing order, so that a change of load slows both alike."""
    seconds: dict[Build, list[float]] = {old: [], new: []}
    for number in range(rounds):
        for build in (new, old) if number % 2 else (old, new):
            folder = build.run(f"{SPEED}-{number}", CASES[SPEED])
            # The first step also pays for the pages that the others reuse.
            seconds[build] += Run("", "", folder / "run").series("timing_s/step")[1:]
    ratios = [after / before for before, after in zip(*seconds.values(), strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)
    before, after = map(min, seconds.values())
    return (
        f"step time, new / old: {median:.3f}, the median of {len(ratios)} pairs (quartiles "
        f"{low:.3f} and {high:.3f}). Fastest steps: {after:.3f} s / {before:.3f} s"
    )


def compare(old_source: str, new_source: str, names: list[str], work: Path, rounds: int) -> int:
    """Prints the differences, and returns the number of cases that have any."""
    old_folder = package_folder(old_source, work / "old-package")
    new_folder = package_folder(new_source, work / "new-package")
    failures = 0
    with Build("old", old_folder, work) as old, Build("new", new_folder, work) as new:
        write_inputs(work / "inputs", names)
        for name in names:
            start = time.monotonic()
            found = compare_case(name, old, new)
            print(f"{name}: {'DIFFERS' if found else 'same'} ({time.monotonic() - start:.0f} s)")
            for line in found[:LINES_PER_CASE]:
                print(f"  {line}")
            if len(found) > LINES_PER_CASE:
                print(f"  and {len(found) - LINES_PER_CASE} more")
            sys.stdout.flush()
            failures += bool(found)
        if SPEED in names and rounds:
            print(step_time_ratio(old, new, rounds))
    print(f"{failures} of {len(names)} cases differ")
    return failures


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"cases: {' '.join(CASES)}")
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default=str(ROOT / "python"), help="default: this one")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="NAME", help="or patterns")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="or patterns")
    parser.add_argument("--rounds", type=int, default=4, help=f"timed runs of `{SPEED}` a build")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new one, for the outputs")
    options = parser.parse_args(argv)

    def matching(patterns: list[str]) -> set[str]:
        for pattern in patterns:
            if not fnmatch.filter(CASES, pattern):
                parser.error(f"no case is named {pattern}. They are: {' '.join(CASES)}")
        return {name for pattern in patterns for name in fnmatch.filter(CASES, pattern)}

    chosen = matching(options.cases) - matching(options.skip)
    if not (names := [name for name in CASES if name in chosen]):
        parser.error("--skip leaves no case")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists: give --keep a new folder")
    with tempfile.TemporaryDirectory(prefix="ferl-compare-") as scratch:
        work = (options.keep or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        try:
            return int(compare(options.old, options.new, names, work, options.rounds) > 0)
        except CommandFailed as failure:
            sys.exit(f"error: {failure}")


if __name__ == "__main__":
    sys.exit(main())
