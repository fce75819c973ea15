"""HTTP to the API server."""

import base64
import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import urllib3
from kubernetes.client import ApiClient, ApiException, Configuration

from joiner.model.config.cluster import ControlPlane

CONNECTIONS = 32
_CONNECT_SECONDS = 3
_READ_SECONDS = 20
_WATCH_READ_SECONDS = 120


class KubeError(Exception):
    """`status` is 0 where the API server did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes API: {message}" + (f" ({status})" if status else ""))
        self.status = status


class Stream(Protocol):
    def __iter__(self) -> Iterator[bytes]: ...

    def close(self) -> None:
        """Ends the iteration, even from another thread."""


class Transport(Protocol):
    def request(self, method: str, path: str, body: object = None) -> bytes:
        """A PATCH is a JSON merge patch."""

    def stream(self, path: str) -> Stream: ...


class _Http(ABC):
    def request(self, method: str, path: str, body: object = None) -> bytes:
        with _translated_errors():
            return bytes(self._send(method, path, body, _READ_SECONDS).data)

    def stream(self, path: str) -> Stream:
        with _translated_errors():
            return _Lines(self._send("GET", path, None, _WATCH_READ_SECONDS, encoding="identity"))

    @abstractmethod
    def _connection(self) -> tuple[Any, str | None]:
        """A client, and the Authorization header."""

    def _send(self, method: str, path: str, body: object, patience: float, encoding: str = "gzip") -> Any:
        client, authorization = self._connection()
        headers = {
            "Accept": "application/json",
            "Accept-Encoding": encoding,
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            "User-Agent": "joiner",
        } | ({"Authorization": authorization} if authorization else {})
        url, timeouts = client.configuration.host + path, (_CONNECT_SECONDS, patience)
        response = client.call_api(method, url, headers, body, None, timeouts).response
        if response.status >= 300:
            raise KubeError(response.status, f"{method} {path.partition('?')[0]}: {_explanation(response.data)}")
        return response


class HttpTransport(_Http):
    """Asks for the endpoint and a token on every call: tokens expire, and a cluster's CA can be rotated."""

    def __init__(self, locate: Callable[[], ControlPlane], token: Callable[[], str]) -> None:
        self._locate, self._token = locate, token
        self._clients: dict[tuple[str, str], Any] = {}

    def _connection(self) -> tuple[Any, str]:
        target = self._locate()
        if (key := (target.endpoint, target.certificate_authority)) not in self._clients:
            configuration = Configuration(host=target.endpoint)
            configuration.ca_cert_data = base64.b64decode(target.certificate_authority).decode()
            self._clients[key] = _client(configuration)
        return self._clients[key], f"Bearer {self._token()}"


class ConfiguredTransport(_Http):
    """For what the kubernetes library has read from a kubeconfig."""

    def __init__(self, configuration: Any) -> None:
        self._client = _client(configuration)

    def _connection(self) -> tuple[Any, str | None]:
        settings = self._client.configuration.auth_settings()  # which renews a token that has expired
        return self._client, settings.get("BearerToken", {}).get("value")


def _client(configuration: Any) -> Any:
    # A refused eviction carries Retry-After, which urllib3 would otherwise sleep through.
    configuration.retries = urllib3.Retry(total=2, redirect=False, respect_retry_after_header=False)
    configuration.connection_pool_maxsize = CONNECTIONS
    return ApiClient(configuration)


class _Lines:
    def __init__(self, response: Any) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        try:
            with _translated_errors():
                yield from self._response
        finally:
            self._response.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # it has ended by itself
            self._response.shutdown()


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
        raise KubeError(0, f"no answer: {error}") from error


def _explanation(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])[:300]
    except (ValueError, KeyError, TypeError):
        return "refused"
