"""The way into this package, which says what to install if a library is missing."""

import json
import sys
from pathlib import Path

from .._doctor import packages
from .._errors import problem


def describe(folder: str, config: str) -> str:
    """The tower of the model in `folder`, whose config is `config`, as JSON."""
    for found in packages.vision():
        if found.level != "ok":
            raise problem(
                folder,
                f"{found.topic}: {found.text}",
                f"run {sys.executable} -m pip install 'ferl[vision]'",
            )
    from .._transformers.refusals import Refusal
    from . import description

    try:
        return json.dumps(description.describe(Path(folder), config))
    except Refusal as refusal:
        cause = f"its vision tower is not supported: {refusal.cause}"
        raise problem(folder, cause, "choose a model that docs/vision.md lists") from refusal
