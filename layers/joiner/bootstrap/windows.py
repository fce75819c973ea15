"""Windows: a PowerShell block that runs the class's own commands, then the image's bootstrap script."""

import re

from joiner.bootstrap.node import NodeSetup

_SCRIPT = r'"$env:ProgramFiles\Amazon\EKS\Start-EKSBootstrap.ps1"'


def render(setup: NodeSetup) -> str:
    plane = setup.control_plane
    options = {
        "EKSClusterName": plane.name,
        "APIServerEndpoint": plane.endpoint,
        "Base64ClusterCA": plane.certificate_authority,
        "DNSClusterIP": setup.dns_address,
        "KubeletExtraArgs": setup.kubelet_flags(),
    }
    call = " ".join(f"-{name} {_literal(value)}" for name, value in options.items())
    own = re.sub(r"(?i)</?powershell>", "", setup.own).strip()  # a closing tag would end the block before the call
    return "\n".join(filter(None, ["<powershell>", own, f"& {_SCRIPT} {call}", "</powershell>"]))


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
