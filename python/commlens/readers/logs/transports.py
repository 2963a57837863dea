"""Warns of the choices of NCCL's that make a job several times slower without failing it."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from commlens.tables.log import Host, Network, Path
from commlens.wording import hosts_text

_SOCKETS = "Socket"  # NCCL's name for its network of last resort


def about_transports(network: Network) -> Iterator[str]:
    if network.spans_hosts:
        yield from _about_sockets(network)
        yield from _about_gpu_direct(network)
        yield from _about_differences(network, "use different networks", lambda host: host.networks)
    yield from _about_differences(
        network, "run different NCCL versions", lambda host: host.versions
    )
    # GPUs on different sockets of one host are joined through its memory in any case.
    hosts = _hosts(network, lambda host: Path.HOST_MEMORY in host.paths)
    if hosts := [name for name in hosts if Path.DIRECT not in network.hosts[name].paths]:
        setting = _setting(network, hosts, "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL")
        yield (
            f"NCCL copies between the GPUs of {hosts_text(hosts)} through host memory (SHM), which "
            "is several times slower than NVLink. "
            + (f"See whether {setting} is needed" if setting else "See `nvidia-smi topo -p2p r`")
        )


def _about_sockets(network: Network) -> Iterator[str]:
    if not (hosts := _hosts(network, _uses_sockets)):
        return
    lacking = [name for name in hosts if network.hosts[name].lacks_infiniband]
    if setting := _setting(network, hosts, "NCCL_IB_DISABLE", "NCCL_NET"):
        reason = f", as {setting} is set. Unset that if the hosts have InfiniBand, RoCE or EFA"
    elif lacking:
        chosen = _setting(network, lacking, "NCCL_IB_HCA")
        reason = (
            f", as it found no InfiniBand device on {hosts_text(lacking)}. Check that "
            "`ibv_devinfo` shows an active port where the job runs, in its container too"
            + (f", and that {chosen} names it" if chosen else "")
        )
    else:
        reason = (
            ". If the hosts have InfiniBand, RoCE or EFA, install its library and NCCL's plugin"
        )
    yield (
        f"NCCL uses TCP sockets between hosts ({hosts_text(hosts)}), which is several times "
        f"slower than RDMA{reason}"
    )


def _about_gpu_direct(network: Network) -> Iterator[str]:
    """NCCL leaves GPUDirect off for some links by design, so only a host with none counts."""
    hosts = _hosts(network, lambda host: Path.STAGED_RDMA in host.paths)
    if hosts := [name for name in hosts if Path.GPU_DIRECT_RDMA not in network.hosts[name].paths]:
        setting = _setting(network, hosts, "NCCL_NET_GDR_LEVEL")
        fix = (
            f"See whether {setting} is needed"
            if setting
            else "Load nvidia-peermem, and see in `nvidia-smi topo -m` that each GPU is near a NIC"
        )
        yield (
            f"NCCL uses no GPUDirect RDMA on {hosts_text(hosts)}, so all that crosses the network "
            f"is copied through host memory. {fix}"
        )


def _about_differences(
    network: Network, verb: str, values_of: Callable[[Host], set[str]]
) -> Iterator[str]:
    hosts = defaultdict(list)
    for name, host in sorted(network.hosts.items()):
        if values := values_of(host):
            hosts[" and ".join(sorted(values))].append(name)
    if len(hosts) > 1:
        sides = sorted(hosts.items(), key=lambda side: len(side[1]))
        listed = "; ".join(f"{value} on {hosts_text(names)}" for value, names in sides)
        yield f"The hosts {verb}, which can slow or hang the whole job: {listed}"


def _uses_sockets(host: Host) -> bool:
    return Path.SOCKETS in host.paths or _SOCKETS in host.networks


def _hosts(network: Network, holds: Callable[[Host], bool]) -> list[str]:
    return sorted(name for name, host in network.hosts.items() if holds(host))


def _setting(network: Network, hosts: list[str], *names: str) -> str | None:
    """Finds one of these variables on any of the hosts, unless it is a switch that is off."""
    found = (
        f"{name}={value}"
        for host in hosts
        for name, value in network.hosts[host].settings.items()
        if name in names and not (name.endswith("DISABLE") and value == "0")
    )
    return next(found, None)
