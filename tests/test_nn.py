"""The ready layers, against one process that holds all experts."""

import copy
from pathlib import Path

import crossdock
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from programs import output_of, torchrun
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def plain_moe(moe, x):
    logits, ids = moe.router(x).topk(moe.top_k)
    gate, up = torch.einsum("...h,...khf->...kf", x, moe.gate_up[ids]).chunk(2, -1)
    return torch.einsum("...kf,...kfh,...k->...h", F.silu(gate) * up, moe.down[ids], logits.softmax(-1))


def wrapped(me, model, wrapper, experts):
    if wrapper == "DDP":
        return DistributedDataParallel(model)
    return fully_shard(model, mesh=init_device_mesh(me.device.type, (me.size,)), ignored_params=experts)


def assert_same_gradients(model, whole, experts, kept):
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        gradient = torch.zeros_like(ours) if ours.grad is None else ours.grad
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        expected = theirs.grad[kept] if ours in experts else theirs.grad
        torch.testing.assert_close(gradient, expected, **CLOSE, msg=lambda text, name=name: f"{name}: {text}")


def training(me, wrapper, shape, ep_size, max_tokens):
    mesh = init_device_mesh(me.device.type, (me.size // ep_size, ep_size))
    alone = dist.new_subgroups(1)[0]

    def make(group, **options):
        torch.manual_seed(0)
        return crossdock.nn.MoE(*shape, group, device=me.device, **options)

    whole = make(alone)
    model = copy.deepcopy(make(mesh.get_group(1), replica_group=mesh.get_group(0), max_tokens=max_tokens))
    batches = torch.randn(me.size, 2, 5, shape[0], device=me.device)
    experts = crossdock.nn.exclude_experts(model)
    parallel = wrapped(me, model, wrapper, experts)
    out = parallel(batches[me.rank].requires_grad_())
    out.square().mean().backward()
    expected = plain_moe(whole, batches)
    expected.square().mean().backward()
    torch.testing.assert_close(out, expected[me.rank], **CLOSE)
    assert_same_gradients(model, whole, experts, list(model.ep.local_experts))


@pytest.mark.parametrize(
    ("wrapper", "shape", "ep_size", "max_tokens"),
    [
        ("DDP", (16, 24, 6, 2), 4, None),
        ("DDP", (13, 7, 3, 3), 4, 10),
        ("FSDP2", (16, 24, 6, 2), 2, 10),
    ],
)
def test_moe_matches_one_process(run, wrapper, shape, ep_size, max_tokens):
    run(training, 4, wrapper, shape, ep_size, max_tokens)


def forgetting(me):
    with pytest.raises(RuntimeError, match=r"exclude_experts\(model\) before"):
        DistributedDataParallel(crossdock.nn.MoE(8, 8, 2, 1))(torch.ones(1, 8))
    with pytest.raises(ValueError, match="Linear has no experts"):
        crossdock.nn.shard_experts(nn.Linear(2, 2))


def test_mistakes_are_named(pool):
    pool.run(forgetting, "aa", "cpu")


def compiled_under_autocast(me):
    torch.compiler.reset()
    torch.manual_seed(0)
    moe = crossdock.nn.MoE(16, 24, 4, 2, max_tokens=10, device=me.device)
    x = torch.randn(me.size, 10, 16, device=me.device)[me.rank]
    results = []
    for layer in (moe, torch.compile(moe, fullgraph=True, backend="aot_eager")):
        with torch.autocast(me.device.type, torch.bfloat16):
            out = layer(x)
        assert out.dtype == torch.bfloat16
        results.append([out, *torch.autograd.grad(out.float().square().sum(), list(moe.parameters()))])
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


def test_moe_compiles_under_autocast(run_on):
    run_on(compiled_under_autocast, "aa")


def captured(me):
    torch.manual_seed(0)
    moe = crossdock.nn.MoE(64, 32, 8, 2, max_tokens=40, device=me.device, dtype=torch.bfloat16)
    torch.manual_seed(me.rank)
    x = torch.randn(40, 64, device=me.device, dtype=torch.bfloat16, requires_grad=True)

    def step():
        out = moe(x)
        return [out.detach(), *torch.autograd.grad(out.float().square().sum(), [x, *moe.parameters()])]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for _ in range(5):
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(results, step())


def test_a_whole_layer_replays_forward_and_backward_in_a_graph(run_cuda):
    run_cuda(captured, 2)


SMALL = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 8},
}


def sharded(me, family, wrapper):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    whole = AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(me.device)
    for name, parameter in whole.named_parameters():
        if name.endswith("proj_bias"):
            parameter.detach().normal_(std=0.1)
    model = copy.deepcopy(whole)
    experts = crossdock.nn.shard_experts(model)
    tokens = torch.randint(97, (me.size, 2, 9), device=me.device)

    greedy = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(tokens[0])}
    assert torch.equal(
        model.generate(tokens[me.rank], synced_gpus=True, **greedy), whole.generate(tokens[me.rank], **greedy)
    )

    parallel = wrapped(me, model, wrapper, experts)
    loss = parallel(tokens[me.rank], labels=tokens[me.rank]).loss
    loss.backward()
    losses = torch.stack([whole(batch, labels=batch).loss for batch in tokens])
    losses.mean().backward()
    torch.testing.assert_close(loss, losses[me.rank], **CLOSE)
    kept = next(
        module.expert_shard.ep.local_experts for module in model.modules() if hasattr(module, "expert_shard")
    )
    assert len(kept) <= 2
    assert_same_gradients(model, whole, experts, list(kept))


@pytest.mark.parametrize(
    ("family", "wrapper"), [("qwen3_moe", "FSDP2"), ("mixtral", "DDP"), ("gpt_oss", "DDP")]
)
def test_a_transformers_model_matches_its_unsharded_self(run_on, family, wrapper):
    run_on(sharded, "aabb", family, wrapper)


def test_the_example_decodes(tmp_path, device):
    example = Path(__file__).parents[1] / "examples/decode.py"
    assert "the same tokens" in output_of(torchrun(2, example, "--device", device, cwd=tmp_path))
