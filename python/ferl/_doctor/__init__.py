"""`ferl doctor`: checks the installation and the machine, and says what to do about each problem.

It is in Python because it must work where the native module does not load. It imports no optional
package, starts no Ray and opens no connection.
"""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path

from . import machine, packages
from .finding import Finding
from .probe import ask_torch


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if ferl cannot train here, and 2 for a mistake in the arguments."""
    parser = argparse.ArgumentParser(
        "ferl doctor",
        description="Check Python, torch, devices, memory, disk, Ray and the extras.",
    )
    parser.add_argument(
        "folder",
        nargs="?",
        default=".",
        metavar="DIR",
        help="where runs will be written (default: the working folder)",
    )
    try:
        folder = Path(parser.parse_args(arguments).folder).expanduser()
    except SystemExit as usage:
        return int(usage.code or 0)

    torch = ask_torch()
    findings = [
        *packages.core(torch),
        *machine.devices(torch),
        machine.memory(),
        *machine.disks(folder, len(torch.gpus)),
        packages.ray(len(torch.gpus)),
        *packages.extras(),
    ]
    for finding in findings:
        print(_render(finding))
    print(f"\n{_verdict(findings)}")
    return int(any(finding.level == "error" for finding in findings))


def _render(finding: Finding) -> str:
    start = f"{finding.level:<9}{finding.topic:<13}"
    text = finding.text + (f"\nhint: {finding.remedy}" if finding.remedy else "")
    return start + textwrap.indent(text, " " * len(start)).lstrip()


def _verdict(findings: list[Finding]) -> str:
    def topics(level: str) -> str:
        return ", ".join(dict.fromkeys(one.topic for one in findings if one.level == level))

    if errors := topics("error"):
        return f"ferl cannot train here until you fix: {errors}."
    if warnings := topics("warning"):
        return f"ferl can train here, but look at: {warnings}."
    return "ferl can train here."
