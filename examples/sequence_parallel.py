"""One video's attention spread over several processes, and checked against one process.

torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py
"""

import argparse
import math
import os
from typing import Any

import mindiesd
from mindiesd.integrations.distributed import ulysses_attention

# isort: split
import torch
import torch.distributed as dist


def start_group() -> torch.device:
    """NCCL on GPUs, HCCL on NPUs and gloo on the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"])) if accelerator else torch.device("cpu")
    if accelerator:
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    return device


def compare(grid: list[int], heads: int, device: torch.device) -> None:
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), math.prod(grid)
    # A model would only ever hold its own tokens. Here every rank draws them all, to check its share.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, tokens, heads, 64).to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    q, k, v = whole.tensor_split(ranks, dim=2)[rank]
    kinds: dict[str, dict[str, Any]] = {
        "dense": {},
        "sparse": {"sparse_type": "rf_v2", "sparsity": 0.8, "latent_shape_q": grid},
    }
    for kind, options in kinds.items():
        out = ulysses_attention(q, k, v, input_layout="BSND", **options)
        alone = mindiesd.sparse_attention(whole[0], whole[1], whole[2], input_layout="BSND", **options)
        difference = (out - alone.tensor_split(ranks, dim=1)[rank]).abs().max().float()
        dist.all_reduce(difference, dist.ReduceOp.MAX)
        if rank == 0:
            print(f"{kind}: {tokens} tokens on {ranks} ranks; largest difference from one process {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grid", type=int, nargs=3, default=[7, 15, 17], metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--heads", type=int, default=8)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    device = start_group()
    try:
        compare(options.grid, options.heads, device)
        dist.barrier()  # torch 2.7's gloo can hang if the group is destroyed straight after a collective
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
