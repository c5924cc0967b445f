"""Trains a small mixture-of-experts language model on the source of Python's own library.

    torchrun --standalone --nproc-per-node 2 examples/train_moe.py

Each rank holds some of the experts, a copy of everything else, and its own part of each batch.
"""

import argparse
import sysconfig
import time
from pathlib import Path

import crossdock
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, LAYERS, CONTEXT = 64, 4, 2, 64
EXPERTS, TOP_K, EXPERT_WIDTH = 8, 2, 128
BYTES = 256


class MoE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ep = crossdock.ExpertParallel(EXPERTS)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        # Every rank draws all experts and keeps its own, so the model does not depend on the ranks.
        mine = list(self.ep.local_experts)
        self.expert_up = nn.Parameter(torch.randn(EXPERTS, WIDTH, EXPERT_WIDTH)[mine] * WIDTH**-0.5)
        self.expert_down = nn.Parameter(torch.randn(EXPERTS, EXPERT_WIDTH, WIDTH)[mine] * EXPERT_WIDTH**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).softmax(-1).topk(TOP_K)
        dtype = torch.bfloat16 if x.is_cuda else x.dtype

        routed = self.ep.dispatch(x.to(dtype), ids, weights)
        y = routed.x
        if len(y) > 0:
            y = F.gelu(F.grouped_mm(y, self.expert_up.to(dtype), offs=routed.offsets))
            y = F.grouped_mm(y, self.expert_down.to(dtype), offs=routed.offsets)
        return self.ep.combine(y, routed, weights=routed.weights).to(x.dtype)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.moe = MoE()

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.rms_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.moe(F.rms_norm(x, [WIDTH]).flatten(0, 1)).view_as(x)
        return out


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, WIDTH)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(F.rms_norm(self.blocks(self.embed(text) + self.position), [WIDTH]))
        return logits


def read_text() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)


def sum_dense_gradients(model: nn.Module) -> None:
    """An expert's gradient already covers every rank's tokens. The other parameters' do not."""
    gradients = [
        p.grad for name, p in model.named_parameters() if "expert" not in name and p.grad is not None
    ]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    for gradient, summed in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(summed.view_as(gradient))


def train(model: nn.Module, device: torch.device, steps: int, batch_size: int) -> list[float]:
    text = read_text()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    sampler = torch.Generator().manual_seed(1)
    losses = []
    started = time.monotonic()
    for step in range(1, steps + 1):
        starts = torch.randint(len(text) - CONTEXT, (batch_size, 1), generator=sampler)
        mine = starts[dist.get_rank() :: dist.get_world_size()]
        batch = text[mine + torch.arange(CONTEXT + 1)].to(device, torch.long)

        logits = model(batch[:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, batch[:, 1:].flatten(), reduction="sum") / (batch_size * CONTEXT)
        optimizer.zero_grad()
        loss.backward()
        sum_dense_gradients(model)
        optimizer.step()

        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item())
        if dist.get_rank() == 0 and (step in (1, steps) or step % 20 == 0):
            print(
                f"step {step:4}/{steps}  loss {losses[-1]:.3f}  {time.monotonic() - started:5.1f} s",
                flush=True,
            )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=32, help="sequences per step, over all ranks")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda where there is a GPU")
    args = parser.parse_args()

    device = crossdock.init(args.device)
    if args.batch_size < dist.get_world_size():
        parser.error(f"--batch-size must be at least the number of ranks, {dist.get_world_size()}")
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    if dist.get_rank() == 0:
        print(f"{EXPERTS} experts on {dist.get_world_size()} {device.type} rank(s)", flush=True)
    train(model, device, args.steps, args.batch_size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
