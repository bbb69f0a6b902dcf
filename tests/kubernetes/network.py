"""The pods' network: a bridge, and a namespace with a new address for each start of a pod."""

import itertools

from support import run

GATEWAY = "10.244.0.1"
NUMBERS = itertools.count(2)


def ip(*commands: str, namespace: str = "") -> None:
    run("ip", *(["-netns", namespace] if namespace else []), "-batch", "-", stdin="\n".join(commands))


def start() -> None:
    # `ip netns` keeps its files there.
    run("mount", "-t", "tmpfs", "none", "/run")
    # A fixed hardware address, or the bridge would take that of a pod, and change it when the pod goes.
    ip("link set lo up", "link add name pods address 02:00:00:00:00:01 type bridge", "link set pods up")
    ip(f"address add {GATEWAY}/16 dev pods")


class Sandbox:
    def __init__(self) -> None:
        number = next(NUMBERS)
        self.name, self.address = f"pod{number}", f"10.244.{number // 256}.{number % 256}"
        ip(
            f"netns add {self.name}",
            f"link add name {self.name} type veth peer name eth0 netns {self.name}",
            f"link set {self.name} master pods up",
        )
        ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {self.address}/16 dev eth0",
            f"route add default via {GATEWAY}",
            namespace=self.name,
        )

    def remove(self) -> None:
        ip(f"netns delete {self.name}")
