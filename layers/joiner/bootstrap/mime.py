"""MIME multi-part user data."""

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

_BY_FIRST_LINE = {"#cloud-config": "text/cloud-config", "#cloud-boothook": "text/cloud-boothook", "#!": SHELL}


@dataclass(frozen=True)
class Part:
    kind: str
    content: str


def join(parts: Sequence[Part]) -> str:
    # A boundary made from the content cannot occur in it, and keeps equal input equal.
    boundary = "joiner-" + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
    sections = "".join(f"--{boundary}\nContent-Type: {part.kind}{_charset(part)}\n\n{part.content}\n" for part in parts)
    return f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{boundary}"\n\n{sections}--{boundary}--\n'


def split(own: str) -> list[Part]:
    """A class's own user data as parts: a MIME archive, or else one NodeConfig, script or cloud-config."""
    text = own.lstrip()
    if not text:
        return []
    if not re.match(r"(?i)(MIME-Version|Content-Type):", text):
        kind = next((kind for start, kind in _BY_FIRST_LINE.items() if text.startswith(start)), None)
        if (
            kind is None
            and re.search(r"""(?m)(^\s*|[{,]\s*)["']?(apiVersion|kind)["']?\s*:\s*["']?(node\.eks|NodeConfig)""", text)
            and _is_yaml(own)
        ):
            return [Part(NODE_CONFIG, own)]
        # cloud-init cannot run a script that does not name its interpreter.
        return [Part(kind, text) if kind else Part(SHELL, f"#!/bin/bash\n{own}")]
    message = email.message_from_bytes(text.encode(), policy=email.policy.compat32)
    if message.get_content_maintype() == "multipart" and not message.is_multipart():
        raise UserDataError("its MIME boundary does not match its parts; start each part with --BOUNDARY")
    parts = []
    for part in message.walk():
        if isinstance(payload := part.get_payload(decode=True), bytes) and payload.strip():
            try:
                parts.append(Part(part.get_content_type(), payload.decode()))
            except UnicodeDecodeError:
                raise UserDataError("a MIME part is not UTF-8 text; include it uncompressed") from None
    return parts


def _is_yaml(text: str) -> bool:
    """A script without a first line may write a NodeConfig to a file. A broken NodeConfig starts like a sound one."""
    if re.match(r"(\s*(#.*|---)\n)*\s*(apiVersion|kind):", text):
        return True
    try:
        return isinstance(yaml.safe_load(text), dict)
    except (yaml.YAMLError, RecursionError):
        return False


def _charset(part: Part) -> str:
    return "" if part.content.isascii() else '; charset="utf-8"'
