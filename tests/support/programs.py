"""Programs that some tests drive, and that `.ci/run` installs."""

import os
import shutil

import pytest


def need(*names: str) -> str:
    """The path of the first that is installed. Without one a test is skipped, except in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
