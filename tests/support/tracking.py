"""MLflow and W&B, with all their files in a test's own folder."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest


@functools.cache
def _empty_store() -> bytes:
    """MLflow takes seconds to make its tables."""
    with tempfile.TemporaryDirectory() as folder:
        pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{folder}/mlflow.db")
        return Path(folder, "mlflow.db").read_bytes()


def mlflow_client(monkeypatch, folder: Path):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    (folder / "mlflow.db").write_bytes(_empty_store())
    return pytest.importorskip("mlflow").MlflowClient()


def mlflow_runs(client) -> dict:
    """Those of the default project, by name."""
    runs = client.search_runs([client.get_experiment_by_name("verl_examples").experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: run for run in runs}


@contextlib.contextmanager
def offline_wandb(monkeypatch, folder: Path) -> Iterator:
    """Its files are complete once this has ended."""
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(folder / "home"))
    try:
        yield wandb
    finally:
        wandb.teardown()
