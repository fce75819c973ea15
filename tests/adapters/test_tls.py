"""The Kubernetes transports, against a server that has the certificate of an old EKS cluster."""

import base64
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import urllib3
from kubernetes.client import Configuration

from joiner.kube.transport import ConfiguredTransport, HttpTransport, KubeError
from joiner.model.config.cluster import ControlPlane
from joiner_sandbox.certificates import write_certificate


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    """Gives urllib3 the defaults that it has on Lambda's Python, whichever Python runs the tests."""
    if sys.version_info < (3, 13):
        monkeypatch.setattr(urllib3.util.ssl_, "sys", SimpleNamespace(**vars(sys) | {"version_info": (3, 13, 0)}))


@pytest.fixture
def server(tmp_path, request):
    address = getattr(request, "param", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

    authority = write_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    with HTTPServer((address, 0), Handler) as http:
        http.socket = context.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(url=f"https://{address}:{http.server_port}", authority=authority)
        http.shutdown()


def from_eks(url, authority, _folder):
    control_plane = ControlPlane("old", url, base64.b64encode(authority).decode(), "10.100.0.0/16", "1.34")
    return HttpTransport(lambda: control_plane, lambda: "token")


def from_kubeconfig(url, authority, folder):
    (folder / "ca.crt").write_bytes(authority)
    return ConfiguredTransport(Configuration(host=url, ssl_ca_cert=str(folder / "ca.crt")))


def test_the_default_verification_refuses_this_certificate(server):
    pool = urllib3.PoolManager(ca_cert_data=server.authority.decode(), retries=False)

    with pytest.raises(urllib3.exceptions.SSLError, match="Missing Authority Key Identifier"):
        pool.request("GET", server.url)


@pytest.mark.parametrize("connect", [from_eks, from_kubeconfig])
def test_a_certificate_without_key_identifiers_is_accepted(server, tmp_path, connect):
    assert connect(server.url, server.authority, tmp_path).request("GET", "/readyz") == b"ok"


@pytest.mark.parametrize("connect", [from_eks, from_kubeconfig])
def test_a_certificate_from_another_authority_is_refused_even_if_the_system_trusts_it(
    server, tmp_path, monkeypatch, connect
):
    (tmp_path / "system.crt").write_bytes(server.authority)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.crt"))
    another_authority = write_certificate(tmp_path)

    with pytest.raises(KubeError, match="certificate verify failed"):
        connect(server.url, another_authority, tmp_path).request("GET", "/readyz")


@pytest.mark.parametrize("connect", [from_eks, from_kubeconfig])
@pytest.mark.parametrize("server", ["127.0.0.2"], indirect=True)
def test_a_certificate_for_another_host_is_refused(server, tmp_path, connect):
    with pytest.raises(KubeError, match="IP address mismatch"):
        connect(server.url, server.authority, tmp_path).request("GET", "/readyz")


def test_a_kubeconfig_may_skip_verification(server):
    configuration = Configuration(host=server.url)
    configuration.verify_ssl = False

    with pytest.warns(urllib3.exceptions.InsecureRequestWarning):
        assert ConfiguredTransport(configuration).request("GET", "/readyz") == b"ok"


def test_an_unreadable_authority_is_a_kube_error(server, tmp_path):
    with pytest.raises(KubeError, match="no certificate"):
        from_kubeconfig(server.url, b"not a certificate", tmp_path).request("GET", "/readyz")
