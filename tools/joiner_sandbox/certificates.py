"""The API server's certificate and its certificate authority.

Neither has key identifiers, as on an EKS cluster that was first created on Kubernetes 1.16 or earlier. Such a cluster
keeps its certificate authority through every upgrade.
"""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from joiner_sandbox.environment import LOOPBACK

_AUTHORITY = "kubernetes"


def write_certificate(folder: Path) -> bytes:
    """Writes tls.crt and tls.key for a server on loopback. Returns the certificate of the authority that signed it."""
    authority_key = ec.generate_private_key(ec.SECP256R1())
    is_authority = x509.BasicConstraints(ca=True, path_length=None)
    authority = _certificate(_AUTHORITY, authority_key, is_authority, authority_key)

    server_key = ec.generate_private_key(ec.SECP256R1())
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))])
    (folder / "tls.crt").write_bytes(_certificate("kube-apiserver", server_key, addresses, authority_key))
    (folder / "tls.key").write_bytes(
        server_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
    )
    return authority


def _certificate(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
    authority_key: ec.EllipticCurvePrivateKey,
) -> bytes:
    """Returns a certificate for `key` that is valid for a year, as PEM."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=365),
    )
    certificate = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)
