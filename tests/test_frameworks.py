"""PyTorch's ways to train in parallel, each against the same training in one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

STEPS, BATCH, WIDTH, HIDDEN = range(4), 12, 6, 20
LEARNING_RATE = 0.1


def mlp(me, seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH)) for _ in range(3)]
    return nn.Sequential(*blocks).to(me.device, torch.float64)


def sgd(model):
    """Adam would hide a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.5)


def batch(me, step):
    """Inputs and targets."""
    generator = torch.Generator().manual_seed(step)
    return torch.randn(2, BATCH, WIDTH, dtype=torch.float64, generator=generator).to(me.device).unbind()


def train(me, model, optimizer=None, steps=STEPS, split_batch=False):
    """Returns the whole batch's loss at each step."""
    optimizer = optimizer or sgd(model)
    losses = []
    for step in steps:
        x, target = (t.chunk(me.size)[me.rank] if split_batch else t for t in batch(me, step))
        me.dawdle()
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if split_batch:
        dist.all_reduce(losses, dist.ReduceOp.AVG)
    return losses


def assert_same_state(model, plain):
    state = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
    assert_close(state, plain.state_dict())


def new_mesh(me, **sizes):
    # DTensor's cache would hand back an equal mesh from an earlier test, whose groups are gone.
    _clear_sharding_prop_cache()
    return init_device_mesh(me.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def ddp(me, build):
    # Only rank 0 starts with the right weights.
    model, plain = nn.SyncBatchNorm.convert_sync_batchnorm(build(me, seed=me.rank)), build(me)
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.001)
    assert_close(train(me, parallel, split_batch=True), train(me, plain))
    assert_same_state(model, plain)


def test_ddp_with_several_buckets(run):
    run(ddp, 3, mlp)


def with_batch_norm(me, seed=0):
    return mlp(me, seed).insert(1, nn.BatchNorm1d(WIDTH).to(me.device, torch.float64))


def test_ddp_with_sync_batch_norm(run_cuda):
    run_cuda(ddp, 3, with_batch_norm)


class SparseLookup(nn.Embedding):
    def __init__(self):
        super().__init__(40, 1, sparse=True, dtype=torch.float64)

    def forward(self, x):
        return super().forward((10 * x).long() % self.num_embeddings).squeeze(-1)


def with_sparse_embedding(me, seed=0):
    return mlp(me, seed).insert(0, SparseLookup())


def test_ddp_with_a_sparse_embedding(run_cpu):
    run_cpu(ddp, 3, with_sparse_embedding)


def fully_sharded(model, mesh):
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


def fsdp(me, sizes):
    model, plain = fully_sharded(mlp(me), new_mesh(me, **sizes)), mlp(me)
    assert_close(train(me, model, split_batch=True), train(me, plain))
    assert_same_state(model, plain)


def test_fsdp2_with_uneven_shards(run):
    run(fsdp, 3, {"shard": 3})


def test_hsdp(run):
    run(fsdp, 4, {"replicate": 2, "shard": 2})


def tensor_parallel(model, mesh):
    """Rows are split between the first two blocks, which adds a reduce-scatter and an all-gather."""
    plan = {
        "0.0": ColwiseParallel(),
        "0.2": RowwiseParallel(output_layouts=Shard(0)),
        "1.0": ColwiseParallel(input_layouts=Shard(0)),
        "1.2": RowwiseParallel(),
        "2.0": ColwiseParallel(),
        "2.2": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan)


def compiled(me, function):
    torch.compiler.reset()
    if me.device.type == "cpu":
        return torch.compile(function, fullgraph=True, backend="aot_eager")
    # Each rank would otherwise start a pool of compilers.
    return torch.compile(function, fullgraph=True, options={"compile_threads": 1})


def dtensor(me, compiles):
    model, plain = tensor_parallel(mlp(me, seed=me.rank), new_mesh(me, tp=me.size)), mlp(me)
    assert_close(train(me, compiled(me, model) if compiles else model), train(me, plain))
    assert_same_state(model, plain)


def test_tensor_parallelism(run):
    run(dtensor, 4, False)


def test_compiled_tensor_parallelism(run):
    run(dtensor, 2, True)


def functional_collectives(me):
    group = dist.group.WORLD

    def sharded_step(weight_rows, x_columns, target_rows):
        weight = functional.all_gather_tensor(weight_rows, 0, group)
        x_rows = torch.cat(functional.all_to_all_single(x_columns, None, None, group).chunk(me.size), 1)
        error = x_rows @ weight.T - target_rows
        gradient = functional.reduce_scatter_tensor(2 * error.T @ x_rows / error.numel(), "avg", 0, group)
        loss = functional.all_reduce(error.square().mean(), "avg", group)
        return weight_rows - LEARNING_RATE * gradient, loss

    torch.manual_seed(0)
    plain = nn.Linear(WIDTH, WIDTH, bias=False).to(me.device, torch.float64)
    weight_rows = plain.weight.detach().chunk(me.size)[me.rank].clone()
    expected_losses = train(me, plain, torch.optim.SGD(plain.parameters(), lr=LEARNING_RATE))
    compiled_step = compiled(me, sharded_step)
    for step in STEPS:
        x, target = batch(me, step)
        x_columns, target_rows = x.chunk(me.size, 1)[me.rank].contiguous(), target.chunk(me.size)[me.rank]
        weight_rows, loss = compiled_step(weight_rows, x_columns, target_rows.clone())
        assert_close(loss, expected_losses[step])
    assert_close(weight_rows, plain.weight.detach().chunk(me.size)[me.rank])


def test_compiled_functional_collectives(run):
    run(functional_collectives, 2)


def pipeline(me):
    block, plain = mlp(me)[me.rank], mlp(me)
    expected_losses = train(me, plain)
    stage = PipelineStage(block, me.rank, me.size, me.device)
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=F.mse_loss)
    optimizer = sgd(block)
    for step in STEPS:
        x, target = batch(me, step)
        me.dawdle()
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(x)
        elif stage.is_last:
            losses = []
            schedule.step(target=target, losses=losses)
            assert_close(torch.stack(losses).mean(), expected_losses[step])
        else:
            schedule.step()
        optimizer.step()
    assert_same_state(block, plain[me.rank])


def test_pipeline_1f1b(run):
    run(pipeline, 3)


def training_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resharding(me, folder, in_background):
    plain = mlp(me)
    expected_losses = train(me, plain)

    model = fully_sharded(mlp(me), new_mesh(me, replicate=2, shard=2))
    optimizer = sgd(model)
    train(me, model, optimizer, STEPS[:2], split_batch=True)
    state = training_state(model, optimizer)
    if in_background:
        # The saving thread needs its own group, as its calls have no order with those of training.
        saved = checkpoint.async_save(state, checkpoint_id=folder, process_group=dist.new_group())
        assert_close(train(me, model, optimizer, STEPS[2:], split_batch=True), expected_losses[2:])
        saved.result()
    else:
        checkpoint.save(state, checkpoint_id=folder)

    model = tensor_parallel(mlp(me, seed=1), new_mesh(me, tp=me.size))
    optimizer = sgd(model)
    state = training_state(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_close(train(me, model, optimizer, STEPS[2:]), expected_losses[2:])
    assert_same_state(model, plain)


@pytest.mark.parametrize("in_background", [False, True], ids=["save", "async_save"])
def test_a_checkpoint_resumes_with_another_sharding(run, tmp_path, in_background):
    run(resharding, 4, tmp_path, in_background)


def compressing(me):
    """The hook's callbacks start all_reduces and wait for them. At full rank it loses nothing."""
    torch.manual_seed(0)
    whole = nn.Linear(64, 64, bias=False, device=me.device)
    model = DistributedDataParallel(copy.deepcopy(whole))
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=me.size, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        batch = torch.randn(me.size, 64, device=me.device)
        for each, rows in [(whole, batch), (model, batch[me.rank])]:
            each.zero_grad()
            # The hook synchronizes its tensors' GPU if the machine has any, even for CPU tensors.
            with mock.patch("torch.cuda.is_available", lambda: me.device.type == "cuda"):
                each(rows).square().mean().backward()
        assert_close(model.module.weight.grad, whole.weight.grad, atol=1e-3, rtol=0)
    assert state.compression_stats()[0] > 1


def test_ddp_with_the_power_sgd_hook(run):
    run(compressing, 2)
