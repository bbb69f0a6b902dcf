"""A network that the tests cannot reach, and nginx at its edge, which passes TCP connections on to the brokers."""

import os
from pathlib import Path

from cluster import BROKERS, HTTP_PORT, PORT, TLS_PORT, port_of
from processes import Process, run, until

ENTRY, HIDDEN = "10.77.0.1", "10.78.0.1"


class Balancer:
    nginx: Process | None = None

    def __init__(self) -> None:
        holder = Process("network", "unshare", "--net", "sh", "-c", "echo ready; exec cat")
        holder.await_word("ready")
        self.within = ["nsenter", f"--net=/proc/{holder.child.pid}/ns/net"]
        run(*f"ip link add name outer type veth peer name inner netns {holder.child.pid}".split())
        for command in ("addr add 10.77.0.2/24 dev outer", "link set outer up"):
            run("ip", *command.split())
        inside = f"addr add {ENTRY}/24 dev inner", f"addr add {HIDDEN}/32 dev lo", "link set inner up", "link set lo up"
        for command in inside:
            run(*self.within, "ip", *command.split())

    def start(self, favourite: int | None = None) -> None:
        """Takes the brokers in turn, or only the favourite while that answers. Earlier connections are cut."""
        if self.nginx:
            self.nginx.kill()
        lines = ["load_module /usr/lib/nginx/modules/ngx_stream_module.so;", "daemon off; master_process off;"]
        lines += [f"pid {os.getcwd()}/nginx.pid;", "events {}", "stream {"]
        for port in (PORT, TLS_PORT, HTTP_PORT):
            lines.append(f"upstream to{port} {{")
            for broker in BROKERS:
                rank = "" if favourite in (None, broker) else "backup"
                lines.append(f"server {HIDDEN}:{port_of(broker, port)} max_fails=0 {rank};")
            lines.append(f"}} server {{ listen {ENTRY}:{port}; proxy_pass to{port}; }}")
        Path("nginx.conf").write_text("\n".join([*lines, "}"]))
        self.nginx = Process("nginx", *self.within, "nginx", "-e", "stderr", "-c", f"{os.getcwd()}/nginx.conf")
        until("nginx listens", lambda: f"{ENTRY}:{HTTP_PORT}" in run(*self.within, "ss", "-Hltn"))

    def close(self) -> None:
        # The kernel would remove it with the namespace, but too late for the next test.
        run("ip", "link", "delete", "outer")
