"""`joiner init`: a cluster's folder, and the CDK app around it."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

import yaml

from joiner.model.config.node_class import STACK_ROLE
from joiner_cli.deployed import CommandError
from joiner_cli.discovery import Discovered

_APP = """from pathlib import Path

from joiner_cdk import synthesize

synthesize(Path(__file__).parent / "clusters")
"""
_CDK = {"app": "python3 app.py", "notices": False, "versionReporting": False, "context": {"cli-telemetry": False}}


def folder_for(root: Path, name: str) -> Path:
    folder = root / "clusters" / name.replace("_", "-")  # it names a stack
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CommandError(f"{folder} exists, and is left as it is; remove it to start again")
    return folder


def write(root: Path, name: str, found: Discovered) -> list[Path]:
    """Returns the files written. None that exists is touched."""
    folder = folder_for(root, name)
    cluster = {"apiVersion": "joiner.dev/v1", "kind": "Cluster", "metadata": {"name": name}, "spec": found.spec}
    files = {
        folder / "cluster.yaml": "".join(f"# {note}\n" for note in found.notes)
        + yaml.safe_dump(cluster, sort_keys=False),
        folder / "pools.yaml": yaml.safe_dump_all([_pool(), _node_class(name, found)], sort_keys=False),
        root / "app.py": _APP,
        root / "cdk.json": json.dumps(_CDK, indent=2) + "\n",
        root / "requirements.txt": _requirement() + "\n",
    }
    absent = [path for path in files if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in absent:
            path.write_text(files[path])
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None
    return absent


def _pool() -> dict[str, Any]:
    wanted = [
        ("kubernetes.io/arch", "In", ["amd64"]),
        ("karpenter.sh/capacity-type", "In", ["on-demand"]),
        ("karpenter.k8s.aws/instance-category", "In", ["c", "m", "r"]),
        ("karpenter.k8s.aws/instance-generation", "Gt", ["4"]),
    ]
    template = {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
        "requirements": [dict(zip(("key", "operator", "values"), each, strict=True)) for each in wanted],
    }
    spec = {"template": {"spec": template}, "limits": {"cpu": 1000}}
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "default"}, "spec": spec}


def _node_class(name: str, found: Discovered) -> dict[str, Any]:
    def terms(ids: list[str]) -> list[dict[str, Any]]:
        return [{"id": each} for each in ids] or [{"tags": {"karpenter.sh/discovery": name}}]

    spec = {
        "role": STACK_ROLE,
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": terms(found.subnets),
        "securityGroupSelectorTerms": terms(found.security_groups),
    }
    return {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": "default"}, "spec": spec}


def _requirement() -> str:
    """Wherever this copy came from: by name alone, pip would look for it in a public index."""
    own = importlib.metadata.distribution("eks-joiner")
    origin = json.loads(own.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"eks-joiner @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"eks-joiner @ {origin['url']}" if origin else f"eks-joiner=={own.version}"
