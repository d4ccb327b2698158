"""Forks a run for each line of its input, and answers with the run's exit status."""

import ctypes
import json
import os
import sys

import torch  # noqa: F401

import ferl

arm = ctypes.CDLL(os.environ.pop("LD_PRELOAD")).arm
arm.argtypes = [ctypes.c_char_p, ctypes.c_long, ctypes.c_bool, ctypes.c_long]

for order in map(json.loads, sys.stdin):
    if (child := os.fork()) == 0:
        log = os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if order["fault"]:
            folder, *how = order["fault"]
            arm(folder.encode(), *how)
        os._exit(ferl.cli(order["arguments"]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
