"""Data-parallel training that loses a rank in mid-step and carries on with the others.

    python examples/survive.py

It starts its own ranks, because torchrun ends all of them when one dies.
"""

import argparse
import multiprocessing
import os
import signal
import sys

import crossdock
import torch
import torch.distributed as dist
from torch import nn

RANKS, STEPS, BATCH = 4, 20, 48
VICTIM, FATAL_STEP = 2, 10


def make_model(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def compute_gradients(model: nn.Module, step: int, rank: int, ranks: int, device: torch.device) -> None:
    """The ranks share one batch, however many they are."""
    batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    x = batch[rank::ranks].to(device)
    model.zero_grad()
    ((model(x) - x.sin().mean(1, keepdim=True)).square().sum() / BATCH).backward()


def agree_on_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> int:
    """A rank may have finished the step in which the others failed, so all copy whoever is furthest."""
    steps = [step] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    state = [model.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, src=steps.index(max(steps)))
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return max(steps)


def train(rank: int, port: int, device_type: str) -> None:
    device = (
        torch.device("cuda", rank % torch.cuda.device_count())
        if device_type == "cuda"
        else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    dist.init_process_group(
        "crossdock",
        store=dist.TCPStore("127.0.0.1", port),
        rank=rank,
        world_size=RANKS,
        pg_options=crossdock.Options(on_error="raise"),
    )
    model, optimizer = make_model(device)
    step = 0
    while step < STEPS:
        compute_gradients(model, step, dist.get_rank(), dist.get_world_size(), device)
        try:
            for parameter in model.parameters():
                assert parameter.grad is not None
                dist.all_reduce(parameter.grad)
                if (rank, step) == (VICTIM, FATAL_STEP):
                    os.kill(os.getpid(), signal.SIGKILL)
            # Before the weights see the gradients.
            crossdock.check()
        except crossdock.Error as error:
            dist.shrink_group(error.ranks)
            step = agree_on_step(model, optimizer, step)
            if dist.get_rank() == 0:
                print(f"lost rank {error.ranks} in step {step}; going on with {dist.get_world_size()}")
            continue
        optimizer.step()
        step += 1

    if dist.get_rank() == 0:
        alone, optimizer = make_model(device)
        for step in range(STEPS):
            compute_gradients(alone, step, 0, 1, device)
            optimizer.step()
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        print(f"the weights differ from one process's by {difference:.1e}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    device = parser.parse_args().device
    # The store must outlive any rank, so it is served from here.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=train, args=(rank, store.port, device)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for rank, process in enumerate(ranks) if rank != VICTIM))


if __name__ == "__main__":
    main()
