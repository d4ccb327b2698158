"""Makes a worker misbehave. Python runs this file at start-up if its folder is on PYTHONPATH."""

import json
import os
import sys
import time
from pathlib import Path


def sabotage(method: str, act: dict) -> None:
    """In the act's rank, before `method` of the collectives, once the file `after` exists."""
    import torch.distributed

    from ferl._ray.collectives import Collectives

    honest = getattr(Collectives, method)

    def dishonest(*arguments):
        done = Path(act["done"])
        is_due = all(Path(path).exists() for path in act["after"])
        if (
            torch.distributed.get_rank() == act["rank"]
            and is_due
            and (act["repeats"] or not done.exists())
        ):
            done.write_text(str(time.time()))
            exec(act["code"], {"os": os, "time": time})
        return honest(*arguments)

    setattr(Collectives, method, dishonest)


if "ferl._ray.worker" in sys.orig_argv:
    for act in json.loads(Path(os.environ["SABOTAGE"]).read_text()):
        sabotage(act["method"], act)
