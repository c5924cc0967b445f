"""What is particular to groups that span hosts. The other files run their tests on such groups too."""

import os
import re
import signal
import time
from datetime import timedelta
from pathlib import Path

import crossdock
import pytest
import torch
import torch.distributed as dist
from programs import on_two_hosts, output_of, script, torchrun
from ranks import Pool
from reference import Case, Layer, check_collectives, check_layer

MIB = 2**20


def any_layout(me):
    for step, elements in enumerate([1, 300, 90001]):
        check_collectives(me, elements, step=step)
    check_layer(me, Case((70, 0, 33), 1000, 11, 4, torch.bfloat16))
    check_layer(me, Case((300,), 512, 11, 2, routing="one expert"))


@pytest.mark.parametrize("hosts", ["abbbbbbbb", "abcd", "cabbac", "aaabb"])
def test_hosts_of_any_size_in_any_order(run_on, hosts):
    run_on(any_layout, hosts, window_size="2MiB")


def network_bytes(call, *arguments):
    """What a call adds, on all ranks together."""
    before = crossdock.stats()["network_bytes_sent"]
    call(*arguments)
    total = torch.tensor(crossdock.stats()["network_bytes_sent"] - before)
    dist.all_reduce(total)
    return total.item()


def assert_near_the_least(sent, least):
    assert least <= sent <= 1.1 * least


def collective_traffic(me):
    others = len(me.by_host()) - 1
    pairs_apart = sum(a != b for a in me.hosts for b in me.hosts)
    whole = torch.ones(me.size * MIB, dtype=torch.int8, device=me.device)
    part = whole[:MIB].clone()
    assert_near_the_least(network_bytes(dist.all_reduce, whole), 2 * others * len(whole))
    assert_near_the_least(network_bytes(dist.all_gather_into_tensor, whole, part), others * len(whole))
    assert_near_the_least(network_bytes(dist.reduce_scatter_tensor, part, whole), others * len(whole))
    assert_near_the_least(network_bytes(dist.all_to_all_single, whole.clone(), whole), pairs_apart * MIB)
    assert_near_the_least(network_bytes(dist.broadcast, part, 1), others * MIB)
    assert_near_the_least(network_bytes(dist.reduce, part, 1), others * MIB)


def expert_traffic(me):
    case = Case((200,), 1024, 4 * me.size, 4)
    crossings = 0
    for rank in range(me.size):
        for holders in (case.ids(me, rank) // 4).tolist():
            crossings += len({me.hosts[holder] for holder in holders} - {me.hosts[rank]})
    layer = Layer(me, case)
    assert_near_the_least(network_bytes(layer.dispatch), 4096 * crossings)
    assert_near_the_least(network_bytes(layer.combine), 4096 * crossings)
    assert_near_the_least(network_bytes(layer.backward), 2 * 4096 * crossings)


@pytest.mark.parametrize("traffic", [collective_traffic, expert_traffic])
@pytest.mark.parametrize("hosts", ["aaaabbbb", "abcacca"])
def test_the_network_carries_the_minimum(run_on, hosts, traffic):
    run_on(traffic, hosts)


def broadcast_bytes(me):
    dist.broadcast(torch.ones(MIB, dtype=torch.int8, device=me.device), 3)
    return round(crossdock.stats()["network_bytes_sent"] / MIB)


def test_no_rank_sends_a_broadcast_more_than_twice(run_on):
    assert run_on(broadcast_bytes, "abcdef") == [0, 0, 0, 2, 2, 1]


def tcp_sockets():
    """This process's, as lists of their columns in the kernel's table."""
    mine = {os.path.realpath(entry).split("[")[-1][:-1] for entry in Path("/proc/self/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return [row for row in rows if row[9] in mine]


def sockets(me):
    assert not tcp_sockets()
    dist.barrier()
    at_first = tcp_sockets()
    # Keeps those who are ahead from dialling before the others have counted.
    dist.barrier()
    check_collectives(me, 10)
    at_last = tcp_sockets()
    dist.barrier()
    listeners = [row[1].split(":")[0] for row in at_first if row[3] == "0A"]
    return listeners, len(at_first) - len(listeners), len(at_last) - len(listeners)


def sockets_on(hosts):
    """In new processes, because Gloo's groups of other tests keep their sockets until they are collected."""
    with Pool() as pool:
        return pool.run(sockets, list(hosts), "cpu")


def test_one_host_opens_no_port():
    assert sockets_on("aa") == [([], 0, 0)] * 2


def test_links_are_made_when_first_needed():
    # On loopback alone. Two gateways and two wards, and after an all_to_all four peers, both ways.
    assert sockets_on("aabbcc") == [(["0100007F"], 4, 8)] * 6


def idle(me):
    for group in (None, dist.new_group()):
        check_collectives(me, 1000, group=group)
    threads = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
    assert threads.count("crossdock-proxy") == 1
    time.sleep(0.1)
    started = time.process_time()
    time.sleep(2)
    return (time.process_time() - started) / 2


def test_one_proxy_serves_all_groups_and_sleeps_when_idle(run_on):
    # Polling takes several times this.
    assert max(run_on(idle, "ab")) < 0.02


def refused(me, options):
    me.join(**options[me.rank])
    with pytest.raises(crossdock.Error) as caught:
        crossdock.reserve(None, me.device)
    return str(caught.value), caught.value.ranks


@pytest.mark.parametrize(
    ("options", "words", "ranks"),
    [
        ([{}, {"ifname": "Eth77"}], r"is 'Eth77', but the interfaces that are up .*\blo\b", [1]),
        ([{"network": "tcp"}, {"network": " Verbs"}], "give all ranks the same CROSSDOCK_NETWORK", [1, 0]),
        ([{"network": "verbs", "nic": "none9"}] * 2, "CROSSDOCK_NETWORK=verbs rules out TCP", [0, 1]),
    ],
)
def test_a_network_that_cannot_be_had_is_named_on_every_rank(run_on, options, words, ranks):
    for message, at_fault in run_on(refused, "ab", options, join=None):
        assert re.search(words, message)
        assert at_fault == ranks


def dying(me):
    check_collectives(me, 10)
    if me.rank == 3:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    tensor = torch.zeros(4 * MIB)
    with pytest.raises(crossdock.Error) as caught:
        while True:
            dist.all_reduce(tensor)
    raise AssertionError(f"blames {caught.value.ranks}")


def test_a_killed_rank_is_named_on_every_host(pool):
    with pytest.raises(AssertionError) as caught:
        pool.run(dying, list("aabbc"), "cpu")
    assert str(caught.value).count("AssertionError: blames [3]") == 4


def stopped(me):
    pids = [None] * me.size
    dist.all_gather_object(pids, os.getpid())
    if me.rank == 1:
        time.sleep(0.1)
        return os.kill(pids[1], signal.SIGSTOP)
    time.sleep(0.3)
    options = dist.AllreduceOptions()
    # The stopped rank's neighbour is the first to give up, and hears nothing of that rank's ward either.
    options.timeout = timedelta(seconds=0.5 if me.rank == 0 else 30)
    try:
        with pytest.raises(crossdock.Error) as caught:
            dist.group.WORLD.allreduce([torch.ones(4)], options).wait()
    finally:
        if me.rank == 0:
            os.kill(pids[1], signal.SIGCONT)
    return caught.value.ranks


def test_a_stopped_gateway_is_named_and_not_its_wards(pool):
    assert pool.run(stopped, list("aabb"), "cpu") == [[1], None, [1], [1]]


# It ends without destroying its groups.
TWO_GROUPS = """
    import os, torch, torch.distributed as dist, crossdock
    if "CROSSDOCK_NIC" in os.environ:
        os.environ["CROSSDOCK_HOST_ID"] = os.environ["RANK"]
    crossdock.init("cpu")
    for group in (None, dist.new_group()):
        tensor = torch.ones(100_000)
        dist.all_reduce(tensor, group=group)
        assert (tensor == dist.get_world_size()).all() and crossdock.stats(group)["network"] == "tcp"
"""


def test_rdma_that_cannot_be_used_is_explained_once(tmp_path):
    process = torchrun(2, script(tmp_path, TWO_GROUPS), cwd=tmp_path, CROSSDOCK_NIC="none9")
    output_of(process)
    assert process.stderr.count("Using TCP instead of RDMA") == 1


def test_two_nodes_that_share_only_ipv6(tmp_path):
    output_of(on_two_hosts(["2001:db8::1/64", "2001:db8::2/64"], script(tmp_path, TWO_GROUPS), cwd=tmp_path))
