"""What both kinds of host do before they load a plug-in."""

import faulthandler
import os

from . import reaper, sources
from .channel import Channel
from .isolation import children, folders, forks, randomness, streams
from .loading import provide_verl


def become_host() -> Channel:
    reaper.fork_host()
    channel = Channel()
    # A host that crashes must not take its last words with it.
    faulthandler.enable()
    forks.own_process()
    children.tag_new_processes()
    randomness.separate_generators()
    sources.use_kept_versions(os.getcwd(), set())
    provide_verl()
    return channel


def separate_calls() -> None:
    """For a host whose calls overlap."""
    streams.separate_streams()
    folders.separate_folders()
