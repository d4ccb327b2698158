"""A worker's process. Its argument is the process id of its actor."""

import faulthandler
import os
import signal
import sys

from .._errors import FerlError
from .._torch import load_native
from . import SET_PARENT_DEATH_SIGNAL, prctl


def main() -> None:
    prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    try:
        load_native()
        from .. import _native
        from .collectives import Torch

        _native.serve_worker(os.environ.pop("FERL_WORKER_TOKEN"), sys.executable, Torch())
    except FerlError as error:
        sys.exit(str(error))
    # torch's own way out would wait for peers that may have gone.
    os._exit(0)


if __name__ == "__main__":
    main()
