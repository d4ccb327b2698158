"""Every test in this folder uses Ray, is marked `ray`, and runs in a network of its own."""

import contextlib
from pathlib import Path

import pytest

from support.cluster import LOOPBACK, Namespace, loopback_head


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.ray)


@pytest.fixture(scope="session")
def network():
    """Gives a context in which there is only a loopback device, if that is permitted."""
    try:
        return Namespace().entered
    except OSError:
        return contextlib.nullcontext


@pytest.fixture(autouse=True)
def quiet(network, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    # At Ray's usual low priority, the test in the other process would starve a private cluster.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    with network():
        yield


@pytest.fixture(scope="session")
def head(network):
    with network():
        node, address = loopback_head()
    with node:
        yield address


@pytest.fixture
def cluster(head, monkeypatch) -> str:
    """Has a run with several workers join the tests' shared cluster, of one node with two CPUs."""
    for name, value in (LOOPBACK | {"RAY_ADDRESS": head}).items():
        monkeypatch.setenv(name, value)
    return head
