"""`joiner init`: writes a cluster's folder of manifests, and the CDK app that deploys it."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

import yaml

from joiner.model.config.node_class import STACK_ROLE
from joiner_cli.deployed import CommandError
from joiner_cli.discovery import Discovered

_APP_PY = """from pathlib import Path

from joiner_cdk import synthesize

synthesize(Path(__file__).parent / "clusters")
"""
_GITIGNORE = "cdk.out/\ntemplate.out/\n.venv/\n__pycache__/\n"
_CDK_JSON = {"app": "python3 app.py", "notices": False, "versionReporting": False, "context": {"cli-telemetry": False}}


def folder_for(root: Path, name: str) -> Path:
    """Returns the folder for a cluster's manifests. Raises CommandError if anything is there already."""
    folder = root / "clusters" / name.replace("_", "-")  # the stack is named after the folder, and cannot have a "_"
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CommandError(f"{folder} exists, and is left as it is; remove it to start again")
    return folder


def write(root: Path, name: str, discovered: Discovered) -> list[Path]:
    """Writes the manifests and the CDK app, and returns the files written. Existing files are left as they are."""
    folder = folder_for(root, name)
    spec = discovered.spec | {"placement": "bind"}
    cluster = {"apiVersion": "joiner.dev/v1", "kind": "Cluster", "metadata": {"name": name}, "spec": spec}
    comments = "".join(f"# {note}\n" for note in discovered.notes)
    files = {
        folder / "cluster.yaml": comments + yaml.safe_dump(cluster, sort_keys=False),
        folder / "pools.yaml": yaml.safe_dump_all(
            [_default_pool(), _default_node_class(name, discovered)], sort_keys=False
        ),
        root / "app.py": _APP_PY,
        root / "cdk.json": json.dumps(_CDK_JSON, indent=2) + "\n",
        root / ".gitignore": _GITIGNORE,
        root / "requirements.txt": _pip_requirement() + "\n",
    }
    new_paths = [path for path in files if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in new_paths:
            path.write_text(files[path])
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None
    return new_paths


def _default_pool() -> dict[str, Any]:
    requirements = [
        ("kubernetes.io/arch", "In", ["amd64"]),
        ("karpenter.sh/capacity-type", "In", ["on-demand"]),
        ("karpenter.k8s.aws/instance-category", "In", ["c", "m", "r"]),
        ("karpenter.k8s.aws/instance-generation", "Gt", ["4"]),
    ]
    template = {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
        "requirements": [
            {"key": key, "operator": operator, "values": values} for key, operator, values in requirements
        ],
    }
    spec = {"template": {"spec": template}, "limits": {"cpu": 1000}}
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "default"}, "spec": spec}


def _default_node_class(name: str, discovered: Discovered) -> dict[str, Any]:
    def selector_terms(ids: list[str]) -> list[dict[str, Any]]:
        return [{"id": resource_id} for resource_id in ids] or [{"tags": {"karpenter.sh/discovery": name}}]

    spec = {
        "role": STACK_ROLE,
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": selector_terms(discovered.subnets),
        "securityGroupSelectorTerms": selector_terms(discovered.security_groups),
    }
    return {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": "default"}, "spec": spec}


def _pip_requirement() -> str:
    """Returns a line for requirements.txt that installs Joiner from wherever this copy was installed from.

    Given the name alone, pip would look for the package in a public index.
    """
    distribution = importlib.metadata.distribution("eks-joiner")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"eks-joiner @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"eks-joiner @ {origin['url']}" if origin else f"eks-joiner=={distribution.version}"
