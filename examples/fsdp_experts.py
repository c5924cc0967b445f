"""Trains a mixture of experts with FSDP2 and expert parallelism on a 2-D mesh.

    torchrun --standalone --nproc-per-node 4 examples/fsdp_experts.py

Dense weights are sharded over all ranks. Experts are split over "ep", and each is sharded over "fsdp".
"""

import argparse
import math
from collections.abc import Sequence

import crossdock
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, LAYERS, TOKENS = 32, 2, 240
EXPERTS, TOP_K, EXPERT_WIDTH = 8, 2, 64


class Experts(nn.Module):
    def __init__(self, mine: Sequence[int]) -> None:
        super().__init__()
        # Every rank draws all experts and keeps its own, so the model does not depend on the ranks.
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, EXPERT_WIDTH)[list(mine)] * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, EXPERT_WIDTH, WIDTH)[list(mine)] * EXPERT_WIDTH**-0.5)

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        # Experts without rows run too: FSDP2 needs the same gradients from every rank.
        experts = zip(torch.split(x, counts), self.up, self.down, strict=True)
        return torch.cat([F.gelu(rows @ up) @ down for rows, up, down in experts])


class Block(nn.Module):
    def __init__(self, ep: crossdock.ExpertParallel) -> None:
        super().__init__()
        self.ep = ep
        self.dense = nn.Linear(WIDTH, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts(ep.local_experts)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dense(x)
        weights, ids = self.router(x).softmax(-1).topk(TOP_K)
        routed = self.ep.dispatch(x, ids, weights)
        y = self.experts(routed.x, routed.counts.tolist())
        out: Tensor = x + self.ep.combine(y, routed, weights=routed.weights)
        return out


def sharded_model(device: torch.device) -> nn.Module:
    ranks = dist.get_world_size()
    ep_ranks = math.gcd(ranks, 2)
    everyone = init_device_mesh(device.type, (ranks,))
    mesh = init_device_mesh(device.type, (ranks // ep_ranks, ep_ranks), mesh_dim_names=("fsdp", "ep"))
    ep = crossdock.ExpertParallel(EXPERTS, mesh.get_group("ep"))

    torch.manual_seed(0)
    blocks = [Block(ep) for _ in range(LAYERS)]
    for block in blocks:
        # An expert's gradient already sums over "ep", so the mean over "fsdp" alone would be too large.
        fully_shard(block.experts, mesh=mesh["fsdp"]).set_gradient_divide_factor(ranks)
        fully_shard(block, mesh=everyone)
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH))
    fully_shard(model, mesh=everyone)
    return model


def train(device: torch.device, steps: int) -> list[float]:
    model = sharded_model(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    sampler = torch.Generator().manual_seed(1)
    losses = []
    for step in range(1, steps + 1):
        batch = torch.randn(TOKENS, WIDTH, generator=sampler)
        x = batch[dist.get_rank() :: dist.get_world_size()].to(device)
        loss = F.mse_loss(model(x), x.flip(-1).abs())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        losses.append(mean.item())
        if dist.get_rank() == 0:
            print(f"step {step:3}/{steps}  loss {losses[-1]:.6f}", flush=True)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda where there is a GPU")
    args = parser.parse_args()
    train(crossdock.init(args.device), args.steps)
    dist.destroy_process_group()
