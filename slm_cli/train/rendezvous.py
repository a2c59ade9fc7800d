"""Connects the processes of a distributed run to each other."""

import importlib
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from slm_cli.errors import SlmError, first_line
from slm_cli.train.ranks import Ranks

log = logging.getLogger(__name__)

_MEETING_TIMEOUT = timedelta(minutes=15)  # the processes meet before they do any work
_EXCHANGE_TIMEOUT = timedelta(hours=12)  # machines that each prepare a large corpus finish far apart
_SILENCE_SECONDS = 45  # after which a machine whose kernel does not answer counts as lost
_PROBE_SECONDS = 5
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def init_process_group(backend: str, ranks: Ranks) -> None:
    """torch's function of this name, with a working network interface and failures as messages."""
    # The group's threads abort the process if they outlive the interpreter, so nothing may keep the group.
    # This module would, as a default argument, were DDP left to import it later.
    importlib.import_module("torch.distributed.nn")
    earlier_connections = _connections()
    master = f"{ranks.master_addr}:{ranks.master_port}"
    try:
        own_address = _address_towards(ranks.master_addr)  # torch would retry a wrong name until the timeout
        if ranks.local_world_size < ranks.world_size:
            log.info("Waiting for all %d processes to connect to %s.", ranks.world_size, master)
        store, _, _ = next(dist.rendezvous("env://", ranks.rank, ranks.world_size, timeout=_MEETING_TIMEOUT))
    except (OSError, UnicodeError, dist.DistError) as error:
        raise SlmError(
            f"The processes of this run cannot meet at {master} ({first_line(error)}). MASTER_ADDR must "
            "name the machine of rank 0, and MASTER_PORT a port that is free there, and all the processes "
            f"must start within {_MEETING_TIMEOUT.seconds // 60} minutes."
        ) from error
    try:
        with _gloo_interface(_choose_interface(store, ranks, own_address)):
            dist.init_process_group(
                backend, store=store, rank=ranks.rank, world_size=ranks.world_size, timeout=_EXCHANGE_TIMEOUT
            )
    except (RuntimeError, OSError) as error:
        raise SlmError(
            f"The processes of this run cannot connect to each other ({first_line(error)}). On each "
            f"machine, set {_INTERFACE_VARIABLE} to the network interface that reaches the others. "
            f"This one has: {', '.join(psutil.net_if_addrs())}."
        ) from error
    for descriptor in _connections() - earlier_connections:
        _keep_alive(descriptor)


def _connections() -> set[int]:
    """The descriptors of this process's TCP connections to other machines."""
    if sys.platform != "linux":  # which alone has the options of `_keep_alive`
        return set()
    connections = psutil.Process().net_connections("tcp")
    return {each.fd for each in connections if each.raddr and each.raddr.ip != each.laddr.ip}


def _keep_alive(descriptor: int) -> None:
    """Make a connection fail soon after its peer has lost power or its network.

    Such a peer closes nothing, so Gloo would wait out its timeout, which must be long enough for a peer that
    is merely busy. TCP keepalive tells the two apart, since a busy machine's kernel still answers. Gloo has
    no setting for it.
    """
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:  # it may have closed
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS)


def _choose_interface(store: dist.Store, ranks: Ranks, own_address: str) -> str | None:
    """The network interface that Gloo must use, or None if its own choice will do.

    Gloo listens on the address of the host name, which Debian and Ubuntu map to 127.0.1.1, out of reach of
    other machines. The interface that leads to a peer is the right one. Rank 0's machine may not know a
    peer's address, so every rank publishes its own.
    """
    store.set(f"slm/address/{ranks.rank}", own_address)
    if os.environ.get(_INTERFACE_VARIABLE) or not _host_name_is_loopback():
        return None
    if _is_loopback(own_address):
        addresses = (store.get(f"slm/address/{rank}").decode() for rank in range(ranks.world_size))
        peer = next((address for address in addresses if not _is_loopback(address)), None)
        if peer is None:  # all the processes are on this machine
            return None
        own_address = _address_towards(peer)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in entries):
            return interface
    return None


@contextmanager
def _gloo_interface(interface: str | None) -> Iterator[None]:
    """Gloo takes its interface from the environment alone, and reads it once, when the group is made."""
    if interface:
        os.environ[_INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ[_INTERFACE_VARIABLE]


def _address_towards(host: str) -> str:
    """This machine's address on its route to `host`. Connecting a UDP socket sends nothing."""
    candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    # IPv4 first: a name may also have an IPv6 address, to which there is no route.
    family, kind, _, _, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _host_name_is_loopback() -> bool:
    try:
        return _is_loopback(socket.gethostbyname(socket.gethostname()))
    except OSError:  # Gloo then falls back on the loopback address
        return True


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
