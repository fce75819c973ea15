"""Splitting and joining the MIME multi-part user data that Amazon Linux reads."""

import email
import email.policy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from joiner.bootstrap.node import UserDataError

NODE_CONFIG = "application/node.eks.aws"
SHELL = "text/x-shellscript"

_TYPES_BY_PREFIX = {"#cloud-config": "text/cloud-config", "#cloud-boothook": "text/cloud-boothook", "#!": SHELL}
_MIME_HEADER = re.compile(r"(?i)(MIME-Version|Content-Type):")
# A NodeConfig's apiVersion or kind, in block or flow style, with or without quotes.
_NODE_CONFIG_FIELD = re.compile(r"""(?m)(^\s*|[{,]\s*)["']?(apiVersion|kind)["']?\s*:\s*["']?(node\.eks|NodeConfig)""")
# An apiVersion or kind key, after nothing but comments and document markers.
_MANIFEST_START = re.compile(r"(\s*(#.*|---)\n)*\s*(apiVersion|kind):")


@dataclass(frozen=True)
class Part:
    """One part of a MIME archive.

    `join` hashes the repr, so renaming this class or a field changes the user data, and so launch templates' names.
    """

    kind: str  # the content type
    content: str


def join(parts: Sequence[Part]) -> str:
    """Returns a multipart/mixed archive of the parts."""
    # A boundary that is a hash of the content cannot occur in the content, and equal parts give equal archives.
    boundary = "joiner-" + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
    sections = "".join(f"--{boundary}\nContent-Type: {_content_type(part)}\n\n{part.content}\n" for part in parts)
    return f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{boundary}"\n\n{sections}--{boundary}--\n'


def split(user_data: str) -> list[Part]:
    """Returns the parts of a node class's userData: a MIME archive, or a single NodeConfig, script or cloud-config."""
    text = user_data.lstrip()
    if not text:
        return []
    if _MIME_HEADER.match(text):
        return _archive_parts(text)
    for prefix, content_type in _TYPES_BY_PREFIX.items():
        if text.startswith(prefix):
            return [Part(content_type, text)]
    # A script without a "#!" line may write a NodeConfig to a file, so mentioning a NodeConfig is not enough.
    if _NODE_CONFIG_FIELD.search(text) and _looks_like_yaml(user_data):
        return [Part(NODE_CONFIG, user_data)]
    # cloud-init cannot run a script that does not name its interpreter.
    return [Part(SHELL, f"#!/bin/bash\n{user_data}")]


def _archive_parts(archive: str) -> list[Part]:
    """Returns the decoded parts of a MIME archive, with nested archives flattened and blank parts left out."""
    message = email.message_from_bytes(archive.encode(), policy=email.policy.compat32)
    if message.get_content_maintype() == "multipart" and not message.is_multipart():
        raise UserDataError("its MIME boundary does not match its parts; start each part with --BOUNDARY")
    parts = []
    for part in message.walk():
        payload = part.get_payload(decode=True)
        if isinstance(payload, bytes) and payload.strip():
            try:
                parts.append(Part(part.get_content_type(), payload.decode()))
            except UnicodeDecodeError:
                raise UserDataError("a MIME part is not UTF-8 text; include it uncompressed") from None
    return parts


def _looks_like_yaml(text: str) -> bool:
    """Whether the text starts like a manifest, or parses as a YAML mapping.

    The start is enough, so that a NodeConfig with a syntax error is not taken for a script.
    """
    if _MANIFEST_START.match(text):
        return True
    try:
        return isinstance(yaml.safe_load(text), dict)
    except (yaml.YAMLError, RecursionError):
        return False


def _content_type(part: Part) -> str:
    return part.kind if part.content.isascii() else f'{part.kind}; charset="utf-8"'
