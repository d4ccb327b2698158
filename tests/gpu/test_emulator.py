"""The emulator's own accounting, on which the tests of memory and of waits rely."""

import pytest
import torch

MB = 1 << 20


def test_tensors_count_until_they_are_freed_and_fail_past_the_capacity(gpu):
    with gpu.holding(3 * MB):
        first, second = (torch.empty(MB, dtype=torch.uint8) for _ in range(2))
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.empty(2 * MB, dtype=torch.uint8)
        del first
        assert gpu.free_memory() == 2 * MB
        assert gpu.take_peak_memory() == (2 * MB, 2 * MB)
        assert gpu.take_peak_memory() == (second.nbytes, second.nbytes)


def test_a_graph_reserves_its_temporaries_and_replays_on_the_same_memory(gpu):
    with gpu.holding(8 * MB) as memory, gpu.logging(operators=True) as calls:
        x = torch.empty(MB // 4)
        with gpu.recording() as graph:
            y = (x + x) * x
        assert (memory.allocated, memory.reserved) == (2 * MB, 3 * MB)
        x.fill_(3)
        graph.replay()
        assert calls == [("operator", "fill_", 0), ("replay", "", 2)]
        assert [node.name for node in gpu.graphs[0]] == ["add", "mul"] and y.eq(18).all()
        del graph
        assert memory.reserved == memory.allocated
