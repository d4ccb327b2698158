"""The way into this package, which says what to install if a library is missing."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._doctor import packages
from .._errors import problem


def describe(folder: str, config: str) -> str:
    """The tower of the model in `folder`, whose config is `config`, as JSON."""
    with _refusing(folder, "its vision tower is not supported"):
        from . import description

        return json.dumps(description.describe(Path(folder), config))


def check(folder: str, config: str) -> None:
    """Runs the start-up check on images."""
    with _refusing(folder, f"ferl cannot give images to `{json.loads(config)['model_type']}`"):
        from . import check

        check.check(Path(folder), config)


@contextmanager
def _refusing(folder: str, what: str) -> Iterator[None]:
    for found in packages.vision():
        if found.level != "ok":
            raise problem(
                folder,
                f"{found.topic}: {found.text}",
                f"run {sys.executable} -m pip install 'ferl[vision]'",
            )
    from .._transformers.refusals import Refusal

    try:
        yield
    except Refusal as refusal:
        cause = f"{what}: {refusal.cause}"
        raise problem(folder, cause, "choose a model that docs/vision.md lists") from refusal
