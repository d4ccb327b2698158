"""The way into this package, which says what to install if transformers is missing or too old."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .._doctor import packages
from .._errors import FerlError, problem


def describe(path: str, config: str) -> str:
    """The description of the model whose `config` was read from `path`, as JSON."""
    if (found := packages.transformers()).level != "ok":
        lack = "which is not installed" if found.level == "absent" else f"and {found.text}"
        raise problem(
            path,
            f"this `{json.loads(config).get('model_type')}` model needs transformers, {lack}",
            f"run {sys.executable} -m pip install 'ferl[transformers]', on Python 3.11 or later",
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
