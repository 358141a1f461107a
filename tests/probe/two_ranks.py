"""Writes the dumps of test_ranks.py: two gloo ranks on loopback, forked so that they share one import."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

from mindiesd import probe
from mindiesd.utils import logger, rank0_logger

# isort: split
import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from .tools import Apply, dump


def collectives(x):
    rank = dist.get_rank()
    late, received = x.clone(), torch.empty(2)
    # Rank 1 joins only after rank 0's message, so until then rank 0's all_reduce cannot have completed.
    if rank == 0:
        work = dist.all_reduce(late, async_op=True)
        late.view(1, 2)
        dist.send(x, 1)
    else:
        dist.recv(torch.empty(2), 0)
        work = dist.all_reduce(late, async_op=True)
    work.wait()
    late.zero_()
    for work in [dist.irecv(received, 1 - rank, tag=1), dist.isend(x, 1 - rank, tag=1)]:
        work.wait()
    gathered, scattered = torch.empty(4), torch.empty(1)
    dist.all_gather_into_tensor(gathered, x)
    dist.reduce_scatter_tensor(scattered, x)
    dist.barrier()
    return received, gathered, scattered, functional.all_reduce(x, "max", dist.group.WORLD) + 0


def total(x):
    dist.all_reduce(x)
    return x


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    logger.info("every rank")
    rank0_logger.info("one rank")
    x = torch.full((2,), rank + 1.0)
    for name in ("collectives", "collectives_again"):
        dump(folder / name, collectives, x)

    def longer_on_rank_1(x):
        return x.neg().neg() if rank else x

    for name, factor in (("good", 1), ("faulty", 1 + rank)):
        steps = longer_on_rank_1, lambda x, factor=factor: x * factor, total
        dump(folder / name, torch.nn.Sequential(*map(Apply, steps)), x)

    model = Apply(collectives)
    with probe.record(model, folder / "abandoned"):
        work = dist.all_reduce(x.clone(), async_op=True) if rank == 0 else None
    if rank == 0:
        dist.send(x, 1)
        work.wait()
    else:
        dist.recv(torch.empty(2), 0)
        dist.all_reduce(x.clone())
    dist.barrier()

    dump(folder / "whole", lambda x: x.sin().cos(), x)
    dump(folder / "killed", lambda x: (x.sin(), os.kill(os.getpid(), signal.SIGKILL)), x)


if __name__ == "__main__":
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            run_rank(rank, Path(sys.argv[1]))
        children.append(child)
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert codes == [-signal.SIGKILL] * 2, codes
