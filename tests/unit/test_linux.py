import os
import select
import socket

import psutil
import pytest

from hvdsafe.util import linux
from hvdsafe.util.descriptors import OwnedDescriptors


@pytest.mark.parametrize("kernel_has_memfd", [True, False])
def test_a_memory_file_has_no_path(monkeypatch, kernel_has_memfd):
    if not kernel_has_memfd:
        monkeypatch.setattr(linux, "_SYS_MEMFD_CREATE", {os.uname().machine: 100_000})
    descriptor = linux.memory_file("hvdsafe-test")
    os.pwrite(descriptor, b"kept", 0)
    assert os.pread(descriptor, 9, 0) == b"kept" and os.fstat(descriptor).st_nlink == 0
    assert os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:") == kernel_has_memfd
    os.close(descriptor)


@pytest.fixture(params=[(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")], ids=["IPv4", "IPv6"])
def server(request):
    family, host = request.param
    if not any(found.address == host for found in psutil.net_if_addrs()["lo"]):
        pytest.skip(f"this host has no address {host}")
    with socket.socket(family) as listening:
        listening.bind((host, 0))
        listening.listen()
        yield listening


def test_only_a_connection_over_the_network_has_a_peer(server):
    address, (one, other) = server.getsockname()[:2], socket.socketpair()
    with socket.create_connection(address, timeout=30) as client, one, other:
        assert [linux.peer_of(found.fileno()) for found in (client, server, one)] == [address, None, None]


def test_a_socket_that_drops_its_packets_does_not_see_its_peer_close(server):
    peers = [socket.create_connection(server.getsockname()[:2], timeout=30) for _ in range(2)]
    with server.accept()[0] as deaf, server.accept()[0] as hearing:
        linux.drop_incoming_packets(deaf.fileno())
        for peer in peers:
            peer.close()
        assert select.select([deaf, hearing], [], [], 30)[0] == [hearing]


def test_a_number_that_the_program_has_reused_is_not_closed(tmp_path):
    owned = OwnedDescriptors()
    reader, writer = owned.pipe()
    with open(tmp_path / "checkpoint", "wb") as file:
        os.dup2(file.fileno(), reader)
    assert not owned.are_intact()
    owned.close_all()
    assert os.write(reader, b"weights") == 7
    os.close(reader)
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(writer)
