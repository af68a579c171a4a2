"""This process's place among those that torchrun or accelerate launch started. On its own it is the only one."""

import os


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_world_size() -> int:
    """The processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_main_process() -> bool:
    """Whether this is the process that prints, writes and pushes."""
    return world_size() == 1 or int(os.environ.get("RANK", "0")) == 0
