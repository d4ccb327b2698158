"""Runs commands in turns of a few seconds, so that a shared host's changing load slows all alike.

Only one runs at a time, and the others are stopped. A job's time is that of its own turns.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

POLL_SECONDS = 0.25


@dataclass
class Job:
    command: list[str]
    # What it prints goes beside this path, in `.out` and `.err`.
    output: Path
    turn_seconds: float = 1.0
    # The start and end of each turn that it has had, by the wall clock.
    turns: list[tuple[float, float]] = field(default_factory=list)
    # Resident, of its whole process tree.
    peak_bytes: int = 0
    # From its first turn until it has ended.
    process: subprocess.Popen | None = None

    def own_seconds(self, start: float, end: float) -> float:
        """How long it ran between two times of the wall clock."""
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.turns)

    def take_turn(self, seconds: float) -> None:
        # Finding the processes takes milliseconds, in which the job does not run.
        stopped = self.processes() if self.process else []
        start = time.time()
        if stopped:
            send(signal.SIGCONT, stopped)
        else:
            self.start()
        root = psutil.Process(self.process.pid)
        while not (has_ended := root.status() == psutil.STATUS_ZOMBIE):
            self.peak_bytes = max(self.peak_bytes, resident_bytes(root))
            if (left := start + seconds - time.time()) <= 0:
                send(signal.SIGSTOP, self.processes())
                break
            time.sleep(min(left, POLL_SECONDS))
        self.turns.append((start, time.time()))
        if has_ended:
            self.finish()

    def start(self) -> None:
        out, err = (self.output.with_suffix(suffix).open("w") for suffix in (".out", ".err"))
        with out, err:
            # In a process group of its own, so that a shell's `fg` does not wake it out of turn.
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                preexec_fn=os.setpgrp,
            )

    def processes(self) -> list[psutil.Process]:
        return tree(psutil.Process(self.process.pid))

    def finish(self) -> None:
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process = None
        if code := os.waitstatus_to_exitcode(status):
            log = self.output.with_suffix(".err").read_text()
            sys.exit(f"{log}\nerror: {' '.join(self.command)} ended with status {code}")
        # The kernel's own record, of the largest single process, catches a peak between two polls.
        self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss * 1024)


def tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def send(number: signal.Signals, processes: list[psutil.Process]) -> None:
    # One by one, since ferl's reward processes have process groups of their own.
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    for process in tree(root):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def run_in_turns(jobs: list[Job], on_end: Callable[[Job], None] = lambda job: None) -> None:
    """Runs the jobs to their ends. If one fails or this process is told to stop, all are ended."""
    # A signal to this process's group does not reach theirs.
    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    waiting = list(jobs)
    try:
        while waiting:
            job = waiting.pop(0)
            job.take_turn(job.turn_seconds if waiting else float("inf"))
            if job.process:
                waiting.append(job)
            else:
                on_end(job)
    finally:
        for job in (job for job in jobs if job.process):
            # With a gentler signal, ferl would first finish its step and save.
            send(signal.SIGKILL, job.processes())
            job.process.wait()


def run(command: list[str], output: Path) -> None:
    run_in_turns([Job(command, output)])
