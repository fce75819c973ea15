"""Finding out whether the cluster serves an optional kind. Discovery needs no right, so asking is never forbidden."""

from http import HTTPStatus

from joiner.kube import wire
from joiner.kube.parsing import parse
from joiner.kube.transport import KubeError, Transport


class _Version(wire.Wire, frozen=True):
    version: str


class _Group(wire.Wire, frozen=True):
    versions: tuple[_Version, ...] = ()  # the preferred one first


class _Resource(wire.Wire, frozen=True):
    name: str


class _ResourceList(wire.Wire, frozen=True):
    resources: tuple[_Resource, ...] = ()


def api_root(transport: Transport, group: str, plural: str) -> str | None:
    """Returns the path of an API version that serves the kind, such as /apis/batch/v1, or None if none does."""
    try:
        for each in parse(transport.request("GET", f"/apis/{group}"), _Group).versions:
            root = f"/apis/{group}/{each.version}"
            if _Resource(plural) in parse(transport.request("GET", root), _ResourceList).resources:
                return root
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
    return None
