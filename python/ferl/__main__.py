"""The `ferl` command."""

import os
import signal
import sys
from typing import NoReturn

from ._api import run_command
from ._interrupts import INTERRUPTED, stop_signals


def fill_closed_streams() -> None:
    """After `2>&-`, the next file to be opened would become standard error."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> NoReturn:
    fill_closed_streams()
    # Outside the command itself, as while torch loads, there is nothing to save.
    for number in stop_signals():
        signal.signal(number, lambda *_: os._exit(INTERRUPTED))
    status = run_command(sys.argv[1:], owns_process=True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # The reader has gone, which Python would complain of as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


if __name__ == "__main__":
    main()
