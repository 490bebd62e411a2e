"""For scripts whose ranks run several commands in one process group."""

import os
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def process_group():
    """None outside torchrun. If it is left open, gloo's threads can abort Python as it exits."""
    if "RANK" not in os.environ:
        yield
        return
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()
