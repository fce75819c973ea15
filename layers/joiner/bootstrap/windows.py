"""User data for Windows."""

import re

from joiner.bootstrap.node import NodeSetup

_BOOTSTRAP_SCRIPT = r'"$env:ProgramFiles\Amazon\EKS\Start-EKSBootstrap.ps1"'


def render(setup: NodeSetup) -> str:
    """Returns a PowerShell block that runs the node class's userData, and then the image's bootstrap script."""
    control_plane = setup.control_plane
    options = {
        "EKSClusterName": control_plane.name,
        "APIServerEndpoint": control_plane.endpoint,
        "Base64ClusterCA": control_plane.certificate_authority,
        "DNSClusterIP": setup.dns_address,
        "ServiceCIDR": control_plane.service_cidr,  # without this option, the script guesses the range
        "KubeletExtraArgs": setup.kubelet_flags(),
    }
    arguments = " ".join(f"-{name} {_quote(value)}" for name, value in options.items())
    # The user's tags are removed, because a closing tag would end the block before the bootstrap script runs.
    custom_commands = re.sub(r"(?i)</?powershell>", "", setup.custom_user_data).strip()
    lines = ["<powershell>"]
    if custom_commands:
        lines.append(custom_commands)
    lines += [f"& {_BOOTSTRAP_SCRIPT} {arguments}", "</powershell>"]
    return "\n".join(lines)


def _quote(text: str) -> str:
    """Returns the text as a single-quoted PowerShell string, in which nothing is expanded."""
    return "'" + text.replace("'", "''") + "'"
