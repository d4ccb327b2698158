"""The benchmark's tools take turns, and are charged for their own turns alone."""

import json
import subprocess
import sys
from pathlib import Path

import psutil

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"

RUNNER = """
import json, sys
from pathlib import Path
from turns import Job, run_in_turns

folder, *programs = sys.argv[1:]
jobs = [
    Job([sys.executable, "-c", program, folder], Path(folder) / str(index), turn_seconds=0.05)
    for index, program in enumerate(programs)
]
run_in_turns(jobs)
print(json.dumps([(job.turns, job.own_seconds(0, 1e12)) for job in jobs]))
"""


def run_in_turns(folder, *programs):
    command = [sys.executable, "-c", RUNNER, folder, *programs]
    return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True, timeout=120)


def test_jobs_alternate_and_are_stopped_outside_their_turns(tmp_path):
    # Each ends once both have seen the other stopped, which cannot happen if one runs to its end.
    program = """
import sys, time, psutil
from pathlib import Path
me, folder = psutil.Process(), Path(sys.argv[1])
while not any(other.status() == psutil.STATUS_STOPPED for other in me.parent().children()):
    time.sleep(0.01)
(folder / f"{me.pid}.saw").touch()
while len(list(folder.glob("*.saw"))) < 2:
    time.sleep(0.01)
"""
    finished = run_in_turns(tmp_path, program, program)
    assert finished.returncode == 0, finished.stderr
    (first, first_seconds), (second, second_seconds) = json.loads(finished.stdout)
    times = [time for turn in sorted(first + second) for time in turn]
    assert times == sorted(times)
    assert first[0] < second[0] < first[1]
    assert min(first_seconds, second_seconds) > 0
    assert first_seconds + second_seconds <= times[-1] - times[0]


def test_a_child_in_a_process_group_of_its_own_is_stopped_with_its_job(tmp_path):
    parent = """
import subprocess, sys
waiting = "import os, sys, time\\nwhile not os.path.exists(sys.argv[1] + '/saw'): time.sleep(0.01)"
subprocess.run([sys.executable, "-c", waiting, sys.argv[1]], start_new_session=True)
"""
    watcher = """
import sys, time, psutil
from pathlib import Path
(parent,) = (job for job in psutil.Process().parent().children() if job != psutil.Process())
while not any(child.status() == psutil.STATUS_STOPPED for child in parent.children()):
    time.sleep(0.01)
Path(sys.argv[1], "saw").touch()
"""
    finished = run_in_turns(tmp_path, parent, watcher)
    assert finished.returncode == 0, finished.stderr


def test_a_job_that_fails_is_quoted_and_leaves_no_other_behind(tmp_path):
    endless = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    failing = """
import sys, time
from pathlib import Path
while not Path(sys.argv[1], "0.out").read_text():
    time.sleep(0.01)
sys.exit("no such model")
"""
    finished = run_in_turns(tmp_path, endless, failing)
    assert finished.returncode == 1
    assert finished.stderr.startswith("no such model")
    assert not psutil.pid_exists(int((tmp_path / "0.out").read_text()))
