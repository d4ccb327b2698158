"""The stages `kernels` and `learning`."""

import json
from collections.abc import Iterator
from pathlib import Path

from ... import _native
from .sizes import Size
from .stages import Result


def kernels(size: Size, _: Path) -> Iterator[Result]:
    for shape in size.kernel_shapes:
        case, verdicts = str(shape), json.loads(_native.check_kernels(size.gpu, *shape))
        errors = {name: error for name, error in verdicts.items() if not isinstance(error, str)}
        for name in verdicts.keys() - errors.keys():
            yield Result(f"{case}, {name}", verdicts[name], passed=False)
        if worst := max(errors, key=errors.__getitem__, default=None):
            text = f"{worst} is furthest off, by {errors[worst]:.0e} of the largest value"
            yield Result(case, f"{len(errors)} agree; {text}", errors)


def learning(size: Size, folder: Path) -> Iterator[Result]:
    """The model is rewarded for even tokens, which are half of what it writes at first."""
    workload, steps = size.learning, size.learning_steps

    def even_share(response: str) -> float:
        return sum(word[-1] in "02468" for word in response.split()) / workload.response_tokens

    workload.write_model(folder, size.device)
    metrics = workload.train(folder, size.device, steps, {"actor.optim.lr": 3e-3}, even_share)
    first, last = (step["critic/score/mean"] for step in (metrics[0], metrics[-1]))
    text = f"from {first:.2f} to {last:.2f} in {steps} steps (at least 0.75)"
    yield Result("mean score", text, {"first": first, "last": last}, last >= 0.75)
