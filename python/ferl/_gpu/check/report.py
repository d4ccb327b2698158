"""The report, as text and as JSON. Both files are complete up to the latest result."""

import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._errors import describe, problem
from .process import Ending
from .stages import STAGES, Result

# How many of the last lines of a stage's log are kept: enough for a deep stack.
LOG_LINES = 400


class Report:
    def __init__(self, path: Path, machine: dict[str, str], names: Sequence[str]) -> None:
        self._stages: dict[str, dict[str, Any]] = {
            name: {"status": "waiting", "results": []} for name in names
        }
        self._whole: dict[str, Any] = {"machine": machine, "passed": None, "stages": self._stages}
        try:
            self._text = path.open("w", encoding="utf-8")
            json_path = path.with_suffix(".json.json" if path.suffix == ".json" else ".json")
            # Nothing belongs beside a report such as /dev/stdout.
            is_stream = not path.is_file() or path.parent == Path("/dev")
            self.paths = [path] if is_stream else [path, json_path]
            self._save()
        except OSError as error:
            cause = f"cannot write the report: {describe(error)}"
            raise problem(str(path), cause, "choose another place with --report") from None
        self._say(", ".join(f"{name} {value}" for name, value in machine.items()))

    def begin(self, name: str) -> None:
        self._stage = self._stages[name]
        self._stage["status"] = "running"
        self._say("", f"{name}: {STAGES[name].title}")
        self._save()

    def add(self, result: Result) -> None:
        # JSON has no NaN.
        figures = {name: x if math.isfinite(x) else None for name, x in result.figures.items()}
        self._stage["results"].append(dataclasses.asdict(result) | {"figures": figures})
        self._say(f"  {'' if result.passed else 'FAILED '}{result.name}: {result.text}")
        self._save()

    def end(self, ending: Ending) -> None:
        for line in dict.fromkeys(ending.log):
            if line.startswith("warning: "):
                passed = "failed its self-check" not in line
                self.add(Result("warning", line.removeprefix("warning: "), passed=passed))
        failures = [f"{r['name']}: {r['text']}" for r in self._stage["results"] if not r["passed"]]
        cause, log = ending.cause or next(iter(failures), None), ending.log[-LOG_LINES:]
        status = "failed" if cause else "passed"
        self._stage |= {"status": status, "seconds": ending.seconds, "cause": cause, "log": log}
        if ending.cause:
            self._say(*(f"  | {line[:200]}" for line in log), f"  {ending.cause}")
        self._say(f"  {'FAILED' if cause else 'passed'} in {ending.seconds:.0f} s")
        self._save()

    def conclude(self) -> bool:
        ours, theirs = self._step_seconds("step"), self._step_seconds("baseline")
        if ours and theirs:
            self._whole["speed_up"] = theirs / ours
            self._say("", f"ferl's step is {theirs / ours:.1f} times as fast as transformers'.")
        causes = {name: stage["cause"] for name, stage in self._stages.items()}
        failures = [f"FAILED {name}: {cause}" for name, cause in causes.items() if cause]
        self._whole["passed"] = not failures
        self._say("", *(failures or ["All checks passed."]))
        self._save()
        return not failures

    def _step_seconds(self, name: str) -> float | None:
        results = self._stages.get(name, {}).get("results", [])
        return next((r["figures"]["seconds"] for r in results if r["name"] == "step"), None)

    def _say(self, *lines: str) -> None:
        for stream in (sys.stdout, self._text):
            print(*lines, sep="\n", file=stream, flush=True)

    def _save(self) -> None:
        for path in self.paths[1:]:
            # Renamed into place, so that a check that is cut short leaves valid JSON.
            partial = path.with_name(f".{path.name}.partial")
            partial.write_text(json.dumps(self._whole, indent=1))
            partial.replace(path)

    def close(self) -> None:
        self._text.close()
