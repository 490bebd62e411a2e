"""A callback that makes one rank fail, and leaves it as stuck as NCCL would."""

import time

import torch
import torch.distributed as dist
from lightning import Callback

from lit_linreg import InputError


def hang(*args, **kwargs):
    time.sleep(600)


class FailOnRank(Callback):
    """Raises an error on one `rank` in the second epoch: `bad_input`, or else a bug."""

    def __init__(self, rank: int, bad_input: bool):
        self.rank = rank
        self.bad_input = bad_input

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch != 1:
            return
        is_pretend = torch.cuda.get_device_name() == "pretend"
        if trainer.global_rank != self.rank:
            if is_pretend:  # Unlike gloo, NCCL does not tell a rank that another has gone.
                hang()
            return
        if is_pretend:  # These two would wait behind the unmatched all-reduce.
            pl_module.cpu = hang
            dist.destroy_process_group = hang
        else:
            dist.all_reduce(torch.ones(12345, device=pl_module.device))
        raise InputError("a part is gone") if self.bad_input else KeyError("a bug")
