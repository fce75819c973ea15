"""MIME multi-part user data."""

import hashlib
from collections.abc import Sequence

NODE_CONFIG = "application/node.eks.aws"

Part = tuple[str, str]  # content type, content


def join(parts: Sequence[Part]) -> str:
    # A boundary made from the content cannot occur in it, and keeps equal input equal.
    boundary = "joiner-" + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
    sections = "".join(f"--{boundary}\nContent-Type: {kind}\n\n{content}\n" for kind, content in parts)
    return f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{boundary}"\n\n{sections}--{boundary}--\n'
