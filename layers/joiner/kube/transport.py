"""HTTP requests to the Kubernetes API server, with every failure translated to KubeError."""

import base64
import contextlib
import json
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, Protocol

import urllib3
from kubernetes.client import ApiClient, ApiException, Configuration

from joiner.model.config.cluster import ControlPlane

CONNECTIONS = 32  # the size of the connection pool, and so the number of threads worth using
_CONNECT_SECONDS = 3
_READ_SECONDS = 20
_WATCH_READ_SECONDS = 120  # a watch is silent for as long as nothing changes
_MAX_ERROR_LENGTH = 300
_BUSY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_FIRST_RETRY_SECONDS = 0.25
_MAX_WAIT_SECONDS = 5  # for all the retries of one read; well within the lease


class KubeError(Exception):
    """A failed call to the API server. `status` is the HTTP status, or 0 if there was no readable response."""

    def __init__(self, status: int, message: str, retry_after: float = 0, budget_cause: str = "") -> None:
        suffix = f" ({status})" if status else ""
        super().__init__(f"Kubernetes API: {message}{suffix}")
        self.status = status
        self.retry_after = retry_after  # how many seconds the API server asked the client to wait
        self.budget_cause = budget_cause  # of a refused eviction: which PodDisruptionBudget refuses, and why

    @property
    def is_busy(self) -> bool:
        """Whether the API server is overloaded or restarting, so that the same read may soon succeed."""
        return self.status in _BUSY_STATUSES


class Stream(Protocol):
    """The lines of a response that stays open, such as a watch."""

    def __iter__(self) -> Iterator[bytes]: ...

    def close(self) -> None:
        """Ends the iteration, even from another thread."""


class Transport(Protocol):
    """A way to reach an API server. A `path` includes its query string."""

    def request(self, method: str, path: str, body: object = None) -> bytes:
        """Sends `body` as JSON, and returns the response's body. A PATCH is sent as a JSON merge patch.

        A GET waits a few seconds for a busy API server. A write never waits: a refused eviction has the same status.
        """

    def stream(self, path: str) -> Stream:
        """Sends a GET, and returns the response's lines as they arrive."""


class _BaseTransport(ABC):
    """A Transport over the kubernetes library's client. Subclasses supply the client and the credentials."""

    def request(self, method: str, path: str, body: object = None) -> bytes:
        waited = 0.0
        while True:
            try:
                with _translated_errors():
                    return bytes(self._send(method, path, body, _READ_SECONDS).data)
            except KubeError as error:
                wait = max(error.retry_after, waited, _FIRST_RETRY_SECONDS)
                if method != "GET" or not error.is_busy or waited + wait > _MAX_WAIT_SECONDS:
                    raise
            time.sleep(wait)
            waited += wait

    def stream(self, path: str) -> Stream:
        with _translated_errors():
            return _ResponseStream(self._send("GET", path, None, _WATCH_READ_SECONDS, encoding="identity"))

    @abstractmethod
    def _connection(self) -> tuple[Any, str | None]:
        """Returns an ApiClient, and the value of the Authorization header, if the request needs that header."""

    def _send(self, method: str, path: str, body: object, read_seconds: float, encoding: str = "gzip") -> Any:
        """Returns the urllib3 response, with its body unread. Raises KubeError unless the status is a success."""
        client, authorization = self._connection()
        headers = {
            "Accept": "application/json",
            "Accept-Encoding": encoding,
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            "User-Agent": "joiner",
        }
        if authorization:
            headers["Authorization"] = authorization
        url = client.configuration.host + path
        timeouts = (_CONNECT_SECONDS, read_seconds)
        response = client.call_api(method, url, headers, body, None, timeouts).response
        if response.status >= 300:
            path_without_query = path.partition("?")[0]
            message = f"{method} {path_without_query}: {_error_message(response.data)}"
            retry_after = _seconds_in(response.headers.get("Retry-After", ""))
            raise KubeError(response.status, message, retry_after, _budget_cause(response.data))
        return response


class HttpTransport(_BaseTransport):
    """The Transport to an EKS cluster.

    `locate` and `token` are called for every request, because tokens expire and a cluster's CA can be rotated.
    """

    def __init__(self, locate: Callable[[], ControlPlane], token: Callable[[], str]) -> None:
        self._locate = locate
        self._token = token
        self._clients: dict[tuple[str, str], Any] = {}  # by endpoint and certificate authority

    def _connection(self) -> tuple[Any, str]:
        control_plane = self._locate()
        key = (control_plane.endpoint, control_plane.certificate_authority)
        if key not in self._clients:
            configuration = Configuration(host=control_plane.endpoint)
            configuration.ca_cert_data = base64.b64decode(control_plane.certificate_authority).decode()
            self._clients[key] = _new_client(configuration)
        return self._clients[key], f"Bearer {self._token()}"


class ConfiguredTransport(_BaseTransport):
    """The Transport for a Configuration that the kubernetes library has loaded from a kubeconfig."""

    def __init__(self, configuration: Any) -> None:
        self._client = _new_client(configuration)

    def _connection(self) -> tuple[Any, str | None]:
        settings = self._client.configuration.auth_settings()  # this call renews an expired token
        return self._client, settings.get("BearerToken", {}).get("value")


def _new_client(configuration: Any) -> Any:
    # A refused eviction carries Retry-After, which urllib3 would otherwise sleep through.
    configuration.retries = urllib3.Retry(total=2, redirect=False, respect_retry_after_header=False)
    configuration.connection_pool_maxsize = CONNECTIONS
    client = ApiClient(configuration)
    if configuration.verify_ssl:
        # The library takes no SSL context, but its pool does. The context already holds the certificate authority.
        pool_settings = client.rest_client.pool_manager.connection_pool_kw
        pool_settings.update(ssl_context=_ssl_context(configuration), ca_certs=None, ca_cert_data=None)
    return client


def _ssl_context(configuration: Any) -> ssl.SSLContext:
    """Returns a context that checks the host name, and trusts only the cluster's certificate authority if it has one.

    Python 3.13 also demands key identifiers, which kubectl does not. A cluster that was first created on Kubernetes
    1.16 or earlier has none, whatever version it runs now.
    """
    context = urllib3.util.create_urllib3_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with _translated_errors():
        if configuration.ssl_ca_cert or configuration.ca_cert_data:
            context.load_verify_locations(cafile=configuration.ssl_ca_cert, cadata=configuration.ca_cert_data)
        else:
            context.load_default_certs()
    return context


class _ResponseStream:
    """A Stream over a urllib3 response."""

    def __init__(self, response: Any) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        try:
            with _translated_errors():
                yield from self._response
        finally:
            self._response.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # the response has already ended
            self._response.shutdown()


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    """Re-raises network errors as KubeError."""
    try:
        yield
    except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
        raise KubeError(0, f"no answer: {error}") from error


def _seconds_in(retry_after: str) -> float:
    """Returns the seconds in a Retry-After header, or 0 if it holds no number. The API server never sends a date."""
    return float(retry_after) if retry_after.isdecimal() else 0


def _error_message(body: bytes) -> str:
    """Returns the message of the Status object in an error response, or a placeholder if there is no Status."""
    try:
        return str(json.loads(body)["message"])[:_MAX_ERROR_LENGTH]
    except (ValueError, KeyError, TypeError):
        return "refused"


def _budget_cause(body: bytes) -> str:
    """Returns what the Status object in an error response says about a PodDisruptionBudget, or ""."""
    try:
        causes = json.loads(body)["details"]["causes"]
        messages = [str(cause["message"]) for cause in causes if cause.get("reason") == "DisruptionBudget"]
    except (ValueError, KeyError, TypeError, AttributeError):
        return ""
    return "; ".join(messages)[:_MAX_ERROR_LENGTH]
