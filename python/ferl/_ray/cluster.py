"""The one connection to Ray. Each method is a command, and returns the message that answers it."""

import functools
import logging
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import actor

Message = dict[str, Any]


class Cluster:
    def __init__(
        self, options: dict[str, Any], environment: dict[str, str], send: Callable[[Message], None]
    ) -> None:
        folder = os.getcwd()
        # Ray puts the working folder first in its actors' `sys.path`, where a user's file would
        # hide a standard module. They need nothing from it, but a runtime env may name its files.
        if options["runtime_env"].keys() <= {"env_vars"}:
            os.chdir("/")
        ray.init(**options, logging_level=logging.ERROR)
        os.chdir(folder)
        self._environment = environment
        self._send = send
        self._group: Any = None
        self._actors: list[Any] = []
        self._endings: list[Any] = []

    def describe(self) -> Message:
        return {"node": ray.get_runtime_context().get_node_id(), "versions": actor.versions()}

    def list_nodes(self) -> Message:
        nodes = [
            {
                "id": node["NodeID"],
                "address": node["NodeManagerAddress"],
                "cpus": int(node["Resources"].get("CPU", 0)),
                "gpus": int(node["Resources"].get("GPU", 0)),
                "memory": int(node["Resources"].get("memory", 0)),
            }
            for node in ray.nodes()
            if node["Alive"]
        ]
        return {"nodes": nodes}

    def place(self, bundles: list[dict[str, float]], ranks: list[int]) -> Message:
        ray.cloudpickle.register_pickle_by_value(actor)
        self._group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
        # One thread waits for the process, and the other says what state it is in.
        worker = ray.remote(num_cpus=0, num_gpus=int("GPU" in bundles[0]), max_concurrency=2)(
            actor.Worker
        )
        for bundle in ranks:
            strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
            self._actors.append(worker.options(scheduling_strategy=strategy).remote())
        return {"placed": ray.get([handle.survey.remote() for handle in self._actors])}

    def start(self, addresses: list[str], folder: str) -> Message:
        token = secrets.token_hex()
        environment = self._environment | {"FERL_WORKER_TOKEN": token}
        pairs = zip(self._actors, addresses, strict=True)
        processes = ray.get([one.start.remote(at, folder, environment) for one, at in pairs])
        self._endings = [handle.wait.remote() for handle in self._actors]
        for rank, ending in enumerate(self._endings):
            ending.future().add_done_callback(functools.partial(self._report_end, rank))
        return {"started": {"token": token, "processes": processes}}

    def inspect(self, rank: int, timeout_s: float) -> Message:
        try:
            return {"inspected": ray.get(self._actors[rank].state.remote(), timeout=timeout_s)}
        except ray.exceptions.RayError:
            return {"inspected": None}

    def leave(self) -> None:
        if self._group is not None:
            for handle in self._actors:
                ray.kill(handle)
            ray.util.remove_placement_group(self._group)
            ray.wait(self._endings, num_returns=len(self._endings), timeout=2)
        ray.shutdown()

    def _report_end(self, rank: int, ending: Future[Message]) -> None:
        error = ending.exception()
        if error is None:
            how = {"process": ending.result()}
        elif isinstance(error, ray.exceptions.OutOfMemoryError):
            how = {"evicted": {}}
        else:
            how = {"actor": {"report": str(error)}}
        self._send({"ended": {"rank": rank, "how": how}})
