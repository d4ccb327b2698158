"""The benchmark's verdicts say which run their figures come from."""

import runpy
from pathlib import Path

import pytest

faster = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "goals.py"))["faster"]


@pytest.mark.parametrize(
    ("runs", "turns", "ferl_seconds", "ending"),
    [
        (["now", "now"], [], 2, "met"),
        (["now", "now"], ["short ferl"], 2.1, "MISSED, in turns"),
        (["old", "now"], ["short ferl"], 2, "met, from two runs"),
        (["old", "old"], ["short ferl"], 2, "met, in turns, from the run of old"),
    ],
)
def test_a_verdict_names_its_source(runs, turns, ferl_seconds, ending):
    measurements = {
        "short trl": {"step": 9, "run": runs[0], "took_turns_with": turns},
        "short ferl": {"step": ferl_seconds, "run": runs[1]},
    }
    assert faster("speed", "short", 4.5).line(measurements, "now").endswith(f"  {ending}")
