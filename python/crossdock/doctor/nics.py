"""Network interfaces, RDMA ports and memlock, judged by the rules of csrc/transport/nic_choice.cpp."""

import re
import resource
from ipaddress import IPv6Address
from pathlib import Path

from crossdock.doctor.report import Finding

# A CPU and a CUDA window of the default size.
LEAST_MEMLOCK = 128 << 20
CAP_IPC_LOCK = 14
OR_TCP = "; or do without RDMA: CROSSDOCK_NETWORK=tcp"


def _read(path: Path) -> str:
    """The kernel refuses to read the attributes of an empty GID entry."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _routable_gid(port: Path) -> str | None:
    candidates = []
    for entry in port.glob("gids/*"):
        if _read(port / "gid_attrs/types" / entry.name) == "RoCE v2":
            gid = IPv6Address(_read(entry) or "::")
            address = gid.ipv4_mapped or gid
            if not address.is_link_local and not address.is_unspecified:
                candidates.append((address.version, int(entry.name)))
    return "GID {1} (IPv{0})".format(*min(candidates)) if candidates else None


def _check_port(port: Path) -> Finding:
    name = f"{port.parents[1].name}:{port.name}"
    if not _read(port / "state").endswith(": ACTIVE"):
        return Finding("remark", "RDMA", f"{name} is down", "check its cable, interface and subnet manager")
    if _read(port / "link_layer") == "InfiniBand":
        return Finding("ok", "RDMA", f"{name} is InfiniBand at {_read(port / 'rate')}")
    if gid := _routable_gid(port):
        return Finding("ok", "RDMA", f"{name} is RoCE v2 at {_read(port / 'rate')}, with {gid}")
    fix = "give its interface an address that is not link-local"
    return Finding("remark", "RDMA", f"{name} has no routable RoCE v2 GID", fix)


def memlock_limit() -> int | None:
    """In bytes, or None where nothing limits this process."""
    capabilities = re.search(r"CapEff:\s*(\w+)", _read(Path("/proc/self/status")))
    exempt = capabilities and int(capabilities[1], 16) >> CAP_IPC_LOCK & 1
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if exempt or limit == resource.RLIM_INFINITY else limit


def examine(sysfs: Path, memlock: int | None, tcp_only: bool) -> list[Finding]:
    up = [path.name for path in sorted(sysfs.glob("class/net/*")) if _read(path / "operstate") == "up"]
    findings = [Finding("ok", "network", f"interfaces that are up: {', '.join(up) or 'none'}")]
    ports: list[Finding] = []
    for device in sorted(sysfs.glob("class/infiniband/*")):
        # EFA and iWARP devices are not channel adapters.
        if _read(device / "node_type").endswith(": CA"):
            ports += map(_check_port, sorted(device.glob("ports/*")))
        else:
            findings.append(Finding("remark", "RDMA", f"{device.name} is neither InfiniBand nor RoCE"))
    findings += ports or [Finding("remark", "RDMA", "no InfiniBand or RoCE hardware, so hosts meet over TCP")]
    wants_rdma = bool(ports) and not tcp_only
    if wants_rdma and all(port.level != "ok" for port in ports):
        findings.append(Finding("problem", "RDMA", "no port is usable", f"repair one of them{OR_TCP}"))
    limit = "unlimited" if memlock is None else f"{memlock >> 10} KiB"
    if wants_rdma and memlock is not None and memlock < LEAST_MEMLOCK:
        fix = f"set ulimit -l unlimited, or Docker's --ulimit memlock=-1{OR_TCP}"
        return [*findings, Finding("problem", "memlock", f"{limit} is too little for RDMA", fix)]
    return [*findings, Finding("ok", "memlock", limit)]
