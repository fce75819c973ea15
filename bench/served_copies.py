"""A larger cluster than the control plane can hold: the functions' lists of pods and nodes go on with copies."""

import contextlib
from collections.abc import Iterator
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import msgspec

from joiner.kube.api import NODES, PODS
from joiner.kube.transport import HttpTransport
from joiner_sandbox.kube_client import Object
from joiner_sandbox.sandbox import Sandbox

_PAGE = 500
_TOKEN = "copies-"  # starts the continue token of a page of copies


@contextlib.contextmanager
def appended(box: Sandbox, copies: int) -> Iterator[None]:
    """Serves that many copies of each pod and node that exists now. They never change, so no watch mentions them."""
    pods, nodes = box.kube.pods(), box.kube.nodes()
    pages = {
        PODS: _pages([_copy_of_pod(pod, number) for number in range(copies) for pod in pods]),
        NODES: _pages([_copy_of_node(node, number) for number in range(copies) for node in nodes]),
    }
    real_request = HttpTransport.request

    def request(transport: HttpTransport, method: str, path: str, body: object = None) -> bytes:
        url = urlsplit(path)
        query = parse_qs(url.query)
        token = query.pop("continue", [""])[0]
        if url.path not in pages or list(query) != ["limit"]:
            return real_request(transport, method, path, body)
        if token.startswith(_TOKEN):
            return pages[url.path][int(token.removeprefix(_TOKEN))]
        page = msgspec.json.decode(real_request(transport, method, path, body), type=dict[str, msgspec.Raw])
        metadata = {"continue": f"{_TOKEN}0"} | msgspec.json.decode(page["metadata"])
        return msgspec.json.encode({"metadata": metadata, "items": page["items"]})

    with mock.patch.object(HttpTransport, "request", request):
        yield


def _pages(items: list[Object]) -> list[bytes]:
    pages: list[bytes] = []
    for start in range(0, len(items), _PAGE):
        position = {"continue": f"{_TOKEN}{len(pages) + 1}"} if start + _PAGE < len(items) else {}
        pages.append(msgspec.json.encode({"metadata": position, "items": items[start : start + _PAGE]}))
    return pages


def _copy_of_pod(pod: Object, number: int) -> Object:
    metadata = pod["metadata"] | {"namespace": f"copy-{number}", "uid": f"{pod['metadata']['uid']}-{number}"}
    return pod | {"metadata": metadata, "spec": pod["spec"] | {"nodeName": f"copy-{number}-{pod['spec']['nodeName']}"}}


def _copy_of_node(node: Object, number: int) -> Object:
    """It has no instance, and so is not Joiner's."""
    name = f"copy-{number}-{node['metadata']['name']}"
    labels = {key: value for key, value in node["metadata"]["labels"].items() if "karpenter" not in key}
    metadata = {"name": name, "uid": name, "labels": labels | {"kubernetes.io/hostname": name}, "finalizers": []}
    return node | {"metadata": node["metadata"] | metadata, "spec": {}}
