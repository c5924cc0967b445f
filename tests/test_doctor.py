"""python -m crossdock doctor."""

import json
from ipaddress import IPv6Address

import pytest
import torch
from crossdock.doctor import gpus, nics, transfer
from crossdock.doctor.report import Finding, Report
from programs import output_of, python, torchrun

V1, V2 = "IB/RoCE v1", "RoCE v2"
LINK_LOCAL = {0: (V1, "::ffff:10.0.0.1"), 1: (V2, "fe80::1"), 2: (V2, "::ffff:169.254.0.1"), 3: (None, "::")}
ROUTABLE = {**LINK_LOCAL, 4: (V2, "fd00::1"), 12: (V2, "::ffff:10.0.0.1"), 100: (V2, "::ffff:10.0.0.2")}


def port(node_type="1: CA", state="4: ACTIVE", link_layer="Ethernet", gids=ROUTABLE):
    files = {"state": state, "link_layer": link_layer, "rate": "400 Gb/sec"}
    for index, (kind, address) in gids.items():
        files[f"gids/{index}"] = IPv6Address(address).packed.hex(":", 2)
        if kind:
            files[f"gid_attrs/types/{index}"] = kind
    return {"node_type": node_type, **{f"ports/1/{name}": text for name, text in files.items()}}


@pytest.mark.parametrize(
    ("devices", "memlock", "tcp_only", "words", "problems"),
    [
        ([], 65536, False, "no InfiniBand or RoCE hardware", []),
        ([port()], None, False, "nic0:1 is RoCE v2 at 400 Gb/sec, with GID 12 (IPv4)", []),
        ([port(gids={**LINK_LOCAL, 7: (V2, "fd00::1")})], 1 << 30, False, "GID 7 (IPv6)", []),
        ([port(link_layer="InfiniBand", gids={})], None, False, "is InfiniBand", []),
        ([port(gids=LINK_LOCAL)], None, False, "no routable RoCE v2 GID", ["RDMA"]),
        ([port(state="1: DOWN")], None, False, "nic0:1 is down", ["RDMA"]),
        ([port(state="1: DOWN"), port()], None, False, "nic1:1 is RoCE v2", []),
        ([port(node_type="7: unspecified")], 65536, False, "neither InfiniBand nor RoCE", []),
        ([port()], 65536, False, "64 KiB is too little", ["memlock"]),
        ([port(state="1: DOWN")], 65536, True, "nic0:1 is down", []),
    ],
)
def test_nics(tmp_path, devices, memlock, tcp_only, words, problems):
    tree = {"net/eth0/operstate": "up", "net/eth1/operstate": "down"}
    for number, files in enumerate(devices):
        tree |= {f"infiniband/nic{number}/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        path = tmp_path / "class" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    findings = nics.examine(tmp_path, memlock, tcp_only)
    assert findings[0].text.endswith(": eth0")
    assert any(words in finding.text for finding in findings)
    assert [finding.topic for finding in findings if finding.level == "problem" and finding.fix] == problems


@pytest.mark.parametrize(
    ("built", "major", "minor", "fix"),
    [
        ("80-real;90-real", 9, 0, None),
        ("80-real", 8, 9, None),
        ("90-real;90-virtual", 12, 0, None),
        ("86-real;86-virtual", 8, 0, "TORCH_CUDA_ARCH_LIST=8.0"),
        ("100-real", 12, 0, "TORCH_CUDA_ARCH_LIST=12.0"),
        ("80-real", 7, 5, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_architectures(built, major, minor, fix):
    finding = gpus.check_architecture("GPU", major, minor, built)
    assert finding.level == ("problem" if fix else "ok")
    assert fix is None or fix in finding.fix


PLAIN, OTHER, WITH_MPS = gpus.Gpu("a", False), gpus.Gpu("b", False), gpus.Gpu("a", True)


@pytest.mark.parametrize(
    ("check", "arguments", "level", "words"),
    [
        (gpus.check_sharing, (PLAIN, [PLAIN, OTHER]), "ok", "of its own"),
        (gpus.check_sharing, (PLAIN, [PLAIN, OTHER, PLAIN]), "remark", "2 ranks take turns"),
        (gpus.check_sharing, (WITH_MPS, [WITH_MPS] * 3), "ok", "3 ranks share"),
        (transfer.check_link, ("verbs", False), "ok", "verbs"),
        (transfer.check_link, ("tcp", False), "remark", "tcp"),
        (transfer.compare, ("ring", torch.tensor([1, 2, 0]), torch.tensor([1, 2, 3])), "problem", "1 of 3"),
    ],
)
def test_single_checks(check, arguments, level, words):
    finding = check(*arguments)
    assert finding.level == level and words in finding.text
    assert bool(finding.fix) == (level != "ok")


def test_peer_access():
    assert gpus.check_peer_access({}) == []
    assert gpus.check_peer_access({(0, 1): True, (1, 0): True})[0].level == "ok"
    (finding,) = gpus.check_peer_access({(0, 1): True, (0, 2): False, (2, 0): False})
    assert finding.level == "remark" and "for 0-2:" in finding.text


def test_equal_findings_are_printed_once():
    common, rare = Finding("remark", "GPU", "none"), Finding("problem", "memlock", "low", "raise it")
    report = Report({rank: [common, common, rare] if rank != 3 else [common] for rank in range(5)})
    assert [" ".join(line.split()) for line in report.as_text().splitlines()] == [
        "remark GPU none",
        "problem memlock low [ranks 0-2, 4]",
        "Fix: raise it",
        "Examined ranks 0-4: 1 problem.",
    ]


def test_healthy_ranks_give_one_report(tmp_path, device):
    # With TCP, the state of this machine's RDMA hardware cannot be a problem.
    env = {"CROSSDOCK_NETWORK": "tcp"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    report = json.loads(output_of(torchrun(2, "-m", "crossdock", "doctor", "--json", cwd=tmp_path, **env)))
    assert report["ok"] and report["ranks"] == [0, 1]
    transfers = [finding for finding in report["findings"] if finding["topic"] == "transfer"]
    assert [finding["text"].split(":")[0] for finding in transfers] == [
        f"{what} on {where}"
        for where in dict.fromkeys(["cpu", device])
        for what in ("all_reduce", "send/recv ring")
    ]
    assert all(finding["level"] == "ok" and finding["ranks"] == [0, 1] for finding in transfers)
    assert any(finding["topic"] == "MPS" for finding in report["findings"]) == (device == "cuda")


def test_a_rank_that_never_joins_is_named(tmp_path):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    doctor = python("-m", "crossdock", "doctor", "--timeout", "1", cwd=tmp_path, **env)
    assert doctor.returncode == 1 and "Traceback" not in doctor.stderr
    assert "rank 1 did not join within 1 s" in doctor.stdout and "Fix: start" in doctor.stdout
