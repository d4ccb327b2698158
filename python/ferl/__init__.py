"""Reinforcement learning for language models, with verl's settings, data and plug-ins.

Importing the package is cheap, since every reward process does it: torch and the native module
load at the first call that needs them. Only torch's version is checked at once.
"""

from . import _startup, _torch
from ._api import Result, cli, evaluate, export, log_probs, sft, train
from ._errors import FerlError, Problem
from ._masked import agg_loss, masked_mean
from ._plugins import register_adv_est, register_policy_loss

__version__ = "0.1.0"

__all__ = [
    "FerlError",
    "Problem",
    "Result",
    "agg_loss",
    "cli",
    "evaluate",
    "export",
    "log_probs",
    "masked_mean",
    "register_adv_est",
    "register_policy_loss",
    "sft",
    "train",
]

# The command says so in its own way, and `ferl doctor` must still run.
if not _startup.is_command() and (_wrong := _torch.wrong_version()):
    raise ImportError(f"{_wrong.cause}: {_wrong.remedy}")
