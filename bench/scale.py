"""One whole invocation on a very large cluster, in a process of its own, so that its CPU and memory are its alone."""

import contextlib
import gzip
import itertools
import json
import os
import ssl
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import msgspec
from moto.ec2.responses import EC2Response

from bench import live_sandbox
from bench.bench_pool import BenchPool
from bench.large_cluster import PODS_PER_NODE, LargeCluster
from bench.results import Row
from joiner.state.table import MAX_WRITES
from joiner_sandbox.environment import LOOPBACK
from joiner_sandbox.kube_client import Object
from joiner_sandbox.sandbox import Sandbox

_PAGE = 500


def run(data: Path | None) -> Iterator[Row]:
    for function in ("provision", "consolidate"):
        for nodes in (500, 5000):
            yield {"Function": function, "Nodes": nodes, "Pods": nodes * PODS_PER_NODE} | measure(
                BenchPool.of(data), function, nodes
            )


def measure(bench_pool: BenchPool, function: str, nodes: int) -> Row:
    with live_sandbox.running(bench_pool) as box:
        cluster = LargeCluster(box, bench_pool, nodes, has_pending=function == "provision")
        pages = cluster.instance_pages(box)
        claims = list(cluster.claims())
        for start in range(0, nodes, MAX_WRITES):
            box.table.write(claims[start : start + MAX_WRITES])
        listing = mock.patch.object(
            EC2Response, "describe_instances", lambda own: pages[int(own._get_params().get("NextToken", 0))]
        )
        with listing, _api_server(box, cluster.lists()) as url:
            box.account.described = {"endpoint": url}
            settings = {
                k: str(v).lower() if v is False else v for k, v in msgspec.to_builtins(box.lambdas.settings).items()
            }
            command = [sys.executable, "-m", "bench.invoke_handler", function, json.dumps(box.bus.tick())]
            output = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True).stdout
    *lines, used = map(json.loads, output.splitlines())
    said = Counter(line.get("message") for line in lines)
    assert said["Instance launched" if function == "provision" else "Removal planned"], output[-2000:]
    return dict(used) | {"Launched": said["Instance launched"], "Removed": said["Removal planned"]}


@contextlib.contextmanager
def _api_server(box: Sandbox, lists: dict[str, Iterator[Object]]) -> Iterator[str]:
    """A stub API server that serves lists in compressed pages, as the real one does, and refuses every write."""
    pages = {path: _pages(items) for path, items in lists.items()}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            query = parse_qs((url := urlsplit(self.path)).query)
            name = {"": url.path, "spec.nodeName=": "unbound"}.get(query.get("fieldSelector", [""])[0], "")
            if name not in pages or "watch" in query:
                return self.do_POST()
            return self._answer(200, pages[name][int(query.get("continue", ["0"])[0])])

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self._answer(403, gzip.compress(b'{"message": "this server only lists"}'))

        do_PATCH = do_POST

        def _answer(self, status: int, body: bytes) -> None:
            self.send_response_only(status)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    context, folder = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), box.plane.kubeconfig.parent
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


def _pages(items: Iterator[Object]) -> list[bytes]:
    pages, page = list[bytes](), list(itertools.islice(items, _PAGE))
    while not pages or page:
        following = list(itertools.islice(items, _PAGE))
        position = {"continue": str(len(pages) + 1)} if following else {}
        pages.append(gzip.compress(msgspec.json.encode({"metadata": position, "items": page}), 1))
        page = following
    return pages
