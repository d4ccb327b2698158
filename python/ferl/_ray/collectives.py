"""torch.distributed for a worker: NCCL between GPUs, and Gloo between CPUs."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from .._session import describe_gpu

# torch's annotations leave out the stores.
dist: Any = torch.distributed

# The driver keeps the deadlines, since it can tell which worker is at fault.
NO_DEADLINE = timedelta(days=7)

# The address, the size in bytes and the dtype of a vector that Rust owns.
Span = tuple[int, int, str]
Wait = Callable[[], object]


class Torch:
    """The Python half of `ferl_cluster::Torch`."""

    def __init__(self) -> None:
        self._store: Any = None

    def gpu(self) -> tuple[str, int]:
        return describe_gpu(0)

    def gpu_memory(self) -> int:
        return torch.cuda.memory_reserved(0)

    def open_store(self, address: str | None) -> str:
        """Opens the rendezvous store, at `address` if the workers are on several nodes."""
        if address is None:
            return f"/proc/{os.getpid()}/fd/{os.memfd_create('ferl-store')}"
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=4096)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, None, True, NO_DEADLINE, False, master_listen_fd=listener.detach()
        )
        return f"{address}:{port}"

    def join(
        self, meeting: str, rank: int, size: int, groups: list[list[list[int]]], on_gpu: bool
    ) -> "Collectives":
        """`groups` has, for each kind of group, the ranks of each such group."""
        if meeting.startswith("/"):
            self._store = dist.FileStore(meeting, -1)
        elif self._store is None:
            address, _, port = meeting.rpartition(":")
            self._store = dist.TCPStore(address, int(port), timeout=NO_DEADLINE)
        # Ray shows each worker only its own GPU.
        device = torch.device("cuda:0" if on_gpu else "cpu")
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=self._store,
            rank=rank,
            world_size=size,
            timeout=NO_DEADLINE,
            device_id=device if on_gpu else None,
        )
        return Collectives(device, [_own_group(kind) for kind in groups])


def _own_group(groups: list[list[int]]) -> Any:
    """Every worker makes every group, even those of the other side."""
    if len(groups[0]) == dist.get_world_size():
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(groups, timeout=NO_DEADLINE)[0]


class Collectives:
    """Each method starts a collective in a kind of group, and returns a function that awaits it.

    Gloo's own all-gather and reduce-scatter go through copies, and take two to six times as long
    as sending each part straight to its place.
    """

    def __init__(self, device: torch.device, groups: list[Any]) -> None:
        self._device = device
        self._groups = groups

    def all_reduce(self, kind: int, values: Span) -> Wait:
        work = dist.all_reduce(self._tensor(values), group=self._groups[kind], async_op=True)
        return _waiter(work)

    def all_gather(self, kind: int, whole: Span, own: Span) -> Wait:
        group, part, parts = self._groups[kind], self._tensor(own), self._tensor(whole)
        if self._device.type == "cuda":
            return _waiter(dist.all_gather_into_tensor(parts, part, group, async_op=True))
        rows, others = parts.view(group.size(), -1), _others(group)
        works = [group.recv([rows[other]], other, 0) for other in others]
        works += [group.send([part], other, 0) for other in others]
        rows[group.rank()] = part
        return _waiter(*works)

    def reduce_scatter(self, kind: int, own: Span, whole: Span) -> Wait:
        group, part, parts = self._groups[kind], self._tensor(own), self._tensor(whole)
        if self._device.type == "cuda":
            return _waiter(dist.reduce_scatter_tensor(part, parts, group=group, async_op=True))
        rows, others = parts.view(group.size(), -1), _others(group)
        received = [part, *(torch.empty_like(part) for _ in others[1:])]
        works = [group.recv([into], other, 0) for into, other in zip(received, others, strict=True)]
        works += [group.send([rows[other]], other, 0) for other in others]

        def wait() -> None:
            _waiter(*works)()
            for term in [*received[1:], rows[group.rank()]]:
                part.add_(term)

        return wait

    def all_to_all(self, peers: tuple[int, list[int], list[int]], into: Span, sent: Span) -> Wait:
        """`peers` is the kind of group, and the length of each member's part of the two vectors."""
        kind, *lens = peers
        tensors = self._tensor(into), self._tensor(sent)
        return _waiter(dist.all_to_all_single(*tensors, *lens, self._groups[kind], async_op=True))

    def send(self, rank: int, values: Span) -> Wait:
        return self._transfer(dist.isend, rank, values)

    def receive(self, rank: int, values: Span) -> Wait:
        return self._transfer(dist.irecv, rank, values)

    def _transfer(self, operation: Any, rank: int, values: Span) -> Wait:
        works = dist.batch_isend_irecv([dist.P2POp(operation, self._tensor(values), rank)])

        def wait() -> None:
            _waiter(*works)()
            # NCCL has only queued it. The heartbeat is to show who waits, and the reply that the
            # weights have arrived.
            if self._device.type == "cuda":
                torch.cuda.current_stream().synchronize()

        return wait

    def _tensor(self, span: Span) -> torch.Tensor:
        address, size, dtype = span
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        return torch.empty(0, dtype=getattr(torch, dtype), device=self._device).set_(storage)


def _others(group: Any) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


def _waiter(*works: Any) -> Wait:
    return lambda: [work.wait() for work in works]
