"""The pages whose examples start a private cluster."""

import pytest

from support import reader
from support.cluster import LOOPBACK
from support.manual import PAGES


@pytest.mark.parametrize("page", list(filter(reader.starts_ray, PAGES)))
def test_the_examples_with_several_workers_run(page, tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    with reader.Reader(reader.write_project(tmp_path / "project"), tmp_path / "home") as newcomer:
        newcomer.follow(page)
