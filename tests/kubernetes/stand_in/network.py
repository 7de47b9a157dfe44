"""The stand-in's network: a bridge, and a namespace on it for each pod. It has no route to anywhere else."""

import os
import socket
import subprocess
from contextlib import contextmanager
from itertools import count

from tests.kubernetes.control_plane import SERVICE_RANGE
from tests.services.rig import wait_until

NODE_ADDRESS = "10.244.0.1"
_numbers = count(2)


def create_bridge():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "these tests need a network namespace of their own: run `make test-cluster`"
    _ip(
        "link set lo up",
        "link add pods type bridge",
        f"address add {NODE_ADDRESS}/24 dev pods",
        "link set pods up",
        f"route add local {SERVICE_RANGE} dev lo",  # so that the Services' router can listen on their addresses
    )


@contextmanager
def pod_network(host_name):
    """Yields the pod's address, and the start of a command that runs in its network."""
    number = next(_numbers)
    address = f"10.244.0.{number}"
    with subprocess.Popen(["unshare", "--net", "--uts", "cat"], stdin=subprocess.PIPE) as holder:
        wait_until(lambda: not os.path.samefile(f"/proc/{holder.pid}/ns/net", "/proc/self/ns/net"))  # noqa: PTH121
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
        _ip(f"link add pod{number} up master pods type veth peer name eth0 netns {holder.pid}")
        inside = "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"
        _ip(*inside, f"route add default via {NODE_ADDRESS}", enter=enter)
        subprocess.run([*enter, "hostname", host_name[:63]], check=True)
        yield address, enter


def _ip(*commands, enter=()):
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
