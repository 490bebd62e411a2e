"""A process group for test scripts whose ranks run several commands in one launch."""

import os
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def process_group():
    """Open a gloo process group under torchrun, and do nothing in a single process.

    The group is closed at the end, because gloo's threads can otherwise abort Python as it exits.
    """
    if "RANK" not in os.environ:
        yield
        return
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()
