import asyncio
from pathlib import Path


async def compute_score(solution_str, ground_truth, **_):
    """The first row is slow: it is scored only once there is a file named `go`."""
    while ground_truth == "0" and not Path("go").exists():
        await asyncio.sleep(0.01)
    return sum(solution_str.encode()) % 10 / 10
