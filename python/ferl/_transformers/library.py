"""The way into this package, which says what to install if transformers is missing."""

import importlib.util
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import FerlError, problem


def describe(path: str, config: str) -> str:
    """The description of the model whose `config` was read from `path`, as JSON."""
    if importlib.util.find_spec("transformers") is None:
        raise problem(
            path,
            f"this `{json.loads(config).get('model_type')}` model needs transformers, "
            "which is not installed",
            f"run {sys.executable} -m pip install 'ferl[transformers]'",
        )
    from . import description

    with _about(path):
        return description.describe(config)


def check(path: str, config: str) -> None:
    """Runs the start-up check on a model that `describe` has accepted."""
    from . import check

    with _about(path):
        check.check(config)


@contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        yield
    except FerlError as error:
        subject, cause, remedy = error.problems[0]
        raise problem(path, f"{subject} is not supported: {cause}", remedy) from None
