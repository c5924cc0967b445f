import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from programs import on_two_hosts, output_of, torchrun

EXAMPLE = Path(__file__).parents[1] / "examples/train_moe.py"
FSDP_EXAMPLE = EXAMPLE.with_name("fsdp_experts.py")


def printed_losses(process):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output_of(process))]


def assert_that_the_loss_falls(process):
    losses = printed_losses(process)
    assert len(losses) == 3
    assert losses[0] > 5 and losses[-1] < 3.3


def test_the_loss_falls(tmp_path, device):
    assert_that_the_loss_falls(torchrun(2, EXAMPLE, "--steps", "40", "--device", device, cwd=tmp_path))


def test_the_loss_falls_on_two_nodes(tmp_path):
    addresses = "192.0.2.1/24", "192.0.2.2/24"
    assert_that_the_loss_falls(
        on_two_hosts(addresses, EXAMPLE, "--steps", "40", "--device", "cpu", cwd=tmp_path)
    )


def plain_moe(self, x):
    """Every expert on every token, with no communication."""
    weights, ids = self.router(x).softmax(-1).topk(2)
    dtype = torch.bfloat16 if x.is_cuda else x.dtype
    outputs = F.gelu(x.to(dtype) @ self.expert_up.to(dtype)) @ self.expert_down.to(dtype)
    return (outputs[ids, torch.arange(len(x), device=x.device)[:, None]] * weights[..., None]).sum(1)


def train(me, plain):
    example = runpy.run_path(str(EXAMPLE))
    if plain:
        example["MoE"].forward = plain_moe

    def model():
        torch.manual_seed(0)
        return example["LanguageModel"]().to(me.device)

    first = model()
    example["train"](first, me.device, 1, 7)
    gradients = {name: parameter.grad.cpu().numpy() for name, parameter in first.named_parameters()}
    return example["train"](model(), me.device, 8, 7), gradients


def test_it_matches_one_process_with_all_experts(run, device):
    [(expected_losses, expected)] = run(train, 1, True)
    results = run(train, 3, False)
    # On a GPU the experts work in bfloat16.
    tolerance = 2e-2 if device == "cuda" else 1e-4
    for losses, _ in results:
        assert losses == pytest.approx(expected_losses, rel=tolerance / 4)
    for name, gradient in expected.items():
        parts = [torch.from_numpy(gradients[name]) for _, gradients in results]
        for found in [torch.cat(parts)] if "expert" in name else parts:
            wanted = torch.from_numpy(gradient)
            assert (found - wanted).norm() <= tolerance * wanted.norm(), name


def train_with_fsdp(me, steps):
    return runpy.run_path(str(FSDP_EXAMPLE))["train"](me.device, steps)


def test_fsdp_with_experts_matches_one_process(run_on, tmp_path, device):
    [expected] = run_on(train_with_fsdp, "a", 8)
    assert expected[-1] < expected[0] / 2
    process = torchrun(4, FSDP_EXAMPLE, "--steps", "8", "--device", device, cwd=tmp_path)
    assert printed_losses(process) == pytest.approx(expected, rel=1e-4)
