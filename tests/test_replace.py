"""CROSSDOCK_REPLACE acts at `import torch`, so each test is a whole program."""

import textwrap

import pytest
import torch
from programs import output_of, python, script, torchrun

PRELUDE = """
    import itertools, os, sys
    import pytest, torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    assert "crossdock" not in sys.modules
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    cpu = device = torch.device("cpu")
    if "cuda" in sys.argv:
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    stores = (dist.FileStore(f"store{index}", -1) for index in itertools.count())

    def start(*backend, **keywords):
        if dist.is_initialized():
            add_up(None, cpu)
            dist.destroy_process_group()
        dist.init_process_group(*backend, store=next(stores), rank=rank, world_size=size, **keywords)

    def bytes_sent(group):
        import crossdock
        return crossdock.stats(group)["peer_bytes_sent"]

    def add_up(group, device):
        ones = torch.ones(1000, device=device)
        dist.all_reduce(ones, group=group)
        assert ones.eq(size).all()

    def check_replaced(name, group=None, devices=(cpu, device)):
        assert dist.get_backend(group) == name
        for device in devices:
            before = bytes_sent(group)
            add_up(group, device)
            assert bytes_sent(group) > before

    def check_real_gloo(group):
        assert isinstance(group._get_backend(cpu), dist.ProcessGroupGloo)
        add_up(group, cpu)
"""


def program_file(folder, source):
    return script(folder, textwrap.dedent(PRELUDE) + textwrap.dedent(source))


def log_lines(process):
    output_of(process)
    return [line for line in process.stderr.splitlines() if line.startswith("crossdock:")]


def test_a_program_for_nccl_runs_on_crossdock_and_keeps_its_gloo(tmp_path, device):
    source = """
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        for name in ("NCCL", dist.Backend.NCCL):
            start(name, pg_options=options)
            objects = [None, None]
            dist.all_gather_object(objects, rank)
            assert objects == [0, 1] and bytes_sent(None) > 0
            assert dist.distributed_c10d._get_object_coll_device() == "cpu"
            check_replaced("nccl")
        assert dist.get_backend_config() == "cuda:nccl"
        check_replaced("nccl", dist.new_group(pg_options=options))
        check_real_gloo(dist.new_group(backend="gloo"))

        import crossdock
        layer = crossdock.ExpertParallel(num_experts=2)
        x = torch.randn(3, 8, device=device)
        routed = layer.dispatch(x, torch.full((3, 1), 1 - rank, device=device), None)
        assert torch.equal(layer.combine(routed.x, routed, weights=None), x)
        small = dist.new_group(pg_options=crossdock.Options(window_size="2MiB"))
        check_replaced("nccl", small)
        assert crossdock.stats(small)["window_bytes"] == 2 << 20

        if device == cpu:
            # Naming a GPU does not touch it, and older PyTorch splits only with one.
            dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        else:
            start()
            check_replaced("undefined")
            start(device_id=device)
        assert dist.new_group().bound_device_id == dist.group.WORLD.bound_device_id
        check_replaced("nccl", dist.split_group(split_ranks=[[0, 1]], pg_options=options))
        mesh = init_device_mesh(device.type, (1, 2), backend_override={1: options})
        check_replaced("nccl", mesh.get_group(1))
        # After the splits, which older PyTorch names by how many groups each rank has.
        assert (dist.new_group([1]) == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 0)

        start("cpu:gloo,cuda:nccl", pg_options=options)
        for group in (dist.group.WORLD, dist.new_group()):
            check_real_gloo(group)
            assert bytes_sent(group) == 0 and group.name() != "undefined"
            check_replaced("cpu:gloo,cuda:nccl", group, {device} - {cpu})
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
        model(torch.full((1,), 2.0 * rank, device=device)).backward()
        assert model.module.weight.grad.item() == 1
        dist.destroy_process_group()
    """
    process = torchrun(2, program_file(tmp_path, source), device, cwd=tmp_path, CROSSDOCK_REPLACE="nccl")
    assert log_lines(process) == ["crossdock: running in place of nccl, as CROSSDOCK_REPLACE asks"]


def test_both_names_can_be_replaced(tmp_path, device):
    source = """
        start("gloo", pg_options=dist.ProcessGroupGloo._Options())
        check_replaced("gloo")
        dist.monitored_barrier()
        check_replaced("nccl", dist.new_group(backend="nccl"))
        start()
        check_replaced("undefined")
        start("cpu:gloo,cuda:nccl")
        check_replaced("cpu:gloo,cuda:nccl")
        check_replaced("cpu:gloo,cuda:nccl", init_device_mesh(device.type, (1, 2)).get_group(1))
        dist.destroy_process_group()
    """
    file = program_file(tmp_path, source)
    process = torchrun(2, file, device, cwd=tmp_path, CROSSDOCK_REPLACE=" Gloo , NCCL")
    assert log_lines(process) == ["crossdock: running in place of nccl and gloo, as CROSSDOCK_REPLACE asks"]


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")
def test_nccl_stays_real_beside_a_replaced_gloo(tmp_path):
    source = """
        import crossdock
        start("cpu:gloo,cuda:nccl", pg_options=dist.ProcessGroupNCCL.Options())
        assert isinstance(dist.group.WORLD._get_backend(device), dist.ProcessGroupNCCL)
        assert isinstance(dist.group.WORLD._get_backend(cpu), crossdock._native.Backend)
        add_up(None, cpu)
        add_up(None, device)
        dist.destroy_process_group()
    """
    file = program_file(tmp_path, source)
    process = python(file, "cuda", cwd=tmp_path, CROSSDOCK_REPLACE="gloo", NCCL_SOCKET_IFNAME="lo")
    assert log_lines(process) == ["crossdock: running in place of gloo, as CROSSDOCK_REPLACE asks"]


def test_an_unknown_name_is_refused_when_a_group_is_made(tmp_path):
    source = """
        with pytest.raises(ValueError, match="CROSSDOCK_REPLACE may list nccl, gloo and deep_ep, not 'mpi'"):
            start("gloo")
    """
    process = python(program_file(tmp_path, source), cwd=tmp_path, CROSSDOCK_REPLACE="nccl,mpi")
    assert log_lines(process) == []


def test_without_the_variable_pytorch_is_untouched(tmp_path, monkeypatch):
    source = """
        c10d = dist.distributed_c10d
        assert c10d._new_process_group_helper.__code__.co_filename == c10d.__file__
        start("gloo")
        check_real_gloo(dist.group.WORLD)
        assert "crossdock" not in sys.modules
    """
    monkeypatch.delenv("CROSSDOCK_REPLACE", raising=False)
    assert log_lines(python(program_file(tmp_path, source), cwd=tmp_path)) == []
