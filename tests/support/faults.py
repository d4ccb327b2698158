"""Faults that strike a run at a chosen moment, and what the run recorded of them."""

import json
import os
from datetime import datetime
from pathlib import Path

from support.data import read_lines
from support.runs import REWARDS

KILL = "os.kill(os.getpid(), 9)"


class Sabotage:
    """Of one rank of the run in `folder`. Each act leaves the time at which it struck."""

    def __init__(self, folder: Path, rank: int = 1) -> None:
        self._folder = folder
        self._rank = rank
        self._plans = folder.with_name(f"{folder.name}-sabotage")
        self._plans.mkdir()
        self._acts = []
        self._reward = []

    def while_updating(self, step: int, code: str = KILL, repeats: bool = False) -> None:
        self._add("updating", "reduce_scatter", [self._rollouts(step)], code, repeats)

    def while_gathering_weights(self, step: int) -> None:
        """With sharded weights, an update's first collective gathers some."""
        self._add("gathering", "all_gather", [self._rollouts(step)], KILL, repeats=False)

    def while_exchanging_tokens(self, step: int) -> None:
        self._add("exchanging", "all_to_all", [self._rollouts(step)], KILL, repeats=False)

    def while_others_update(self, step: int) -> None:
        """Rank 0 kills the worker, and never ends its update."""
        code = f"import json; {self._kill()}; time.sleep(3600)"
        self._add("updating", "reduce_scatter", [self._rollouts(step)], code, False)
        self._acts[-1]["rank"] = 0

    def while_receiving_weights(self, step: int) -> None:
        self._add("publishing", "receive", [self._rollouts(step)], KILL, repeats=False)

    def while_rearranging(self, step: int) -> None:
        """On shared devices, as the weights that `step` has made go to the sampler's layout."""
        self._add("sampling", "receive", [self._rollouts(step)], KILL, repeats=False)

    def while_saving(self, step: int) -> None:
        after = [self._rollouts(step), self._folder / ".checkpoint.partial"]
        self._add("saving", "all_gather", after, KILL, repeats=False)

    def while_sampling(self, step: int) -> None:
        """The first response to be scored kills the worker, and never gets its score."""
        source = f"""
import json, os, runpy, time
from pathlib import Path
honest = runpy.run_path({str(REWARDS)!r})["compute_score"]

def compute_score(**arguments):
    done = Path({str(self._plans / "sampling")!r})
    if ({step == 1} or Path({str(self._rollouts(step - 1))!r}).exists()) and not done.exists():
        done.write_text(str(time.time()))
        {self._kill()}
        time.sleep(3600)
    return honest(**arguments)
"""
        path = self._plans / "reward.py"
        path.write_text(source)
        self._reward = [f"custom_reward_function.path={path}", "reward.timeout_s=3600"]

    def settings(self) -> list[str]:
        plan = self._plans / "acts.json"
        plan.write_text(json.dumps(self._acts))
        paths = [str(Path(__file__).with_name("saboteur")), os.environ.get("PYTHONPATH")]
        variables = "+ray_kwargs.ray_init.runtime_env.env_vars"
        return [
            f"{variables}.PYTHONPATH='{os.pathsep.join(filter(None, paths))}'",
            f"{variables}.SABOTAGE={plan}",
            *self._reward,
        ]

    def has_struck(self, phase: str) -> bool:
        return (self._plans / phase).exists()

    def delay(self, fault: dict) -> float:
        """Seconds from the act to the record of it."""
        struck = float((self._plans / fault["phase"]).read_text())
        return datetime.fromisoformat(fault["time"]).timestamp() - struck

    def _kill(self) -> str:
        workers = f"json.load(open({str(self._folder / 'workers.json')!r}))"
        return f"os.kill({workers}[{self._rank}]['pid'], 9)"

    def _rollouts(self, step: int) -> Path:
        return self._folder / "rollouts" / f"{step}.jsonl"

    def _add(self, phase: str, method: str, after: list[Path], code: str, repeats: bool) -> None:
        act = {"rank": self._rank, "method": method, "code": code, "repeats": repeats}
        self._acts.append(act | {"after": [*map(str, after)], "done": str(self._plans / phase)})


def faults_in(folder: Path) -> list[dict]:
    path = folder / "faults.jsonl"
    return read_lines(path) if path.exists() else []


def workers_in(folder: Path) -> list[dict]:
    return json.loads((folder / "workers.json").read_text())
