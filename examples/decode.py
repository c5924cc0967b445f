"""Greedy decoding with a small MoE model, each step one replay of a CUDA graph.

    torchrun --nproc-per-node=2 examples/decode.py

Without a GPU the same steps run eagerly.
"""

import argparse
import sys
from collections.abc import Callable

import crossdock
import torch
import torch.distributed as dist
from torch import Tensor, nn

VOCABULARY, HIDDEN, SEQUENCES, STEPS = 512, 256, 16, 32


class Model(nn.Module):
    """It keeps a running state for each sequence, where a transformer would keep keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.norm = nn.RMSNorm(HIDDEN)
        # With max_tokens the layers' shapes are static, and they never wait for the GPU.
        self.layers = nn.ModuleList(
            crossdock.nn.MoE(HIDDEN, 128, 16, 4, max_tokens=SEQUENCES) for _ in range(2)
        )
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def advance(self, tokens: Tensor, state: Tensor) -> None:
        x = self.embedding(tokens) + state
        for layer in self.layers:
            x = x + layer(self.norm(x))
        state.copy_(self.norm(x))
        tokens.copy_(self.head(state).argmax(-1))


def decode(step: Callable[[], None], prompt: Tensor, tokens: Tensor, state: Tensor) -> Tensor:
    tokens.copy_(prompt)
    state.zero_()
    text = []
    for _ in range(STEPS):
        step()
        text.append(tokens.clone())
    return torch.stack(text, 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    device = crossdock.init(parser.parse_args().device)
    torch.manual_seed(0)
    model = Model().to(device, torch.bfloat16)
    prompt = torch.arange(SEQUENCES, device=device) + dist.get_rank() * SEQUENCES
    tokens, state = prompt.clone(), torch.zeros(SEQUENCES, HIDDEN, device=device, dtype=torch.bfloat16)

    def step() -> None:
        model.advance(tokens, state)

    # Also the warm-up that a capture needs.
    eager = decode(step, prompt, tokens, state)
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    again = decode(graph.replay if device.type == "cuda" else step, prompt, tokens, state)
    crossdock.check()
    if not torch.equal(again, eager):
        sys.exit("the two runs differ")
    if dist.get_rank() == 0:
        print(f"both runs give the same tokens: {again[0, :12].tolist()} ...")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
