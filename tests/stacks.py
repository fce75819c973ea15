"""One synthesis under cdk-nag, which every test and worker shares until the code changes."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from joiner_local import conda
from tests.documents import as_yaml, cluster, node_class, node_pool

ROOT = Path(__file__).parents[1]
_APP = """from pathlib import Path
from aws_cdk import App, Environment, Stack, Validations
from cdk_nag import AwsSolutionsChecks
from joiner_cdk import Joiner

app = App()
Validations.of(app).add_plugins(AwsSolutionsChecks(app))
for folder in sorted(Path("clusters").iterdir()):
    environment = Environment(region="cn-north-1") if folder.name == "china" else None
    Joiner(Stack(app, f"joiner-{folder.name}", env=environment), "Joiner", path=folder)
app.synth()
"""
TAGS = {"team": "platform", "cost center": "42"}
_OTLP = {"endpoint": "http://collector.internal:4318/v1/metrics", "headersParameter": "/team/otlp"}
_IAM = "arn:aws:iam::111122223333"
_WINDOW = {"nodes": "0", "schedule": "30 22 * * fri", "duration": "4h"}
_PRIVATE = {
    "network": {
        "vpc": "vpc-0123456789abcdef0",
        "subnets": ["subnet-0123456789abcdef0"],
        "clusterSecurityGroup": "sg-0123456789abcdef0",
        "endpoints": ["ec2", "dynamodb"],
        "routeTables": ["rtb-0123456789abcdef0"],
        "cidrs": ["10.0.0.0/16"],
    },
    "existing": {
        "functionRoles": {"watch": f"{_IAM}:role/OwnWatch"},
        "nodeRole": "OwnNodes",
        "instanceProfiles": {"OwnNodes": "own-nodes"},
        "accessEntries": ["OwnNodes", "OwnWatch"],
        "permissionsBoundary": f"{_IAM}:policy/Boundary",
        "ebsKeys": ["arn:aws:kms:us-east-1:111122223333:key/1234"],
    },
    "rbac": "manual",
    "livePools": {"enabled": True},
    "alarmTopic": "arn:aws:sns:us-east-1:111122223333:pager",
    "logRetentionDays": 7,
    "tags": TAGS,
    "otlp": _OTLP,
}
_CHINA = {
    "network": _PRIVATE["network"] | {"endpoints": ["ec2", "eks", "sts", "ecr.api", "ecr.dkr", "ssm", "events", "s3"]},
    "existing": {"functionRoles": {"consolidate": "arn:aws-cn:iam::111122223333:role/OwnConsolidate"}},
    "triggers": ["audit"],
}
_EVERY_RIGHT = {
    "zones": {"followZonalShift": True},
    "surge": {"namespaces": ["shop"]},
    "placement": "bind",
    "pools": {"default": {"standby": {"nodes": 1, "instanceType": "m7i.large"}}},
    "otlp": _OTLP,
}
_CLUSTERS = {
    "china": [cluster(**_CHINA), node_pool(), node_class()],
    "other": [
        cluster(triggers=["audit"], timeZone="Europe/Berlin"),
        node_pool(disruption={"budgets": [{"nodes": "5"}, _WINDOW]}),
        node_class(role="OwnRole", amiFamily="AL2023", amiSelectorTerms=[{"ssmParameter": "/team/ami:3"}]),
    ],
    "shadow": [cluster(mode="shadow", **_EVERY_RIGHT), node_pool(), node_class()],
    "private": [cluster(**_PRIVATE), node_pool(), node_class()],
    "test": [
        cluster(**_EVERY_RIGHT),
        node_pool(),
        node_class(),
    ],
}


def synthesize(folder, app=None):
    (folder / "app.py").write_text(app or (ROOT / "app.py").read_text())
    no_credentials = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    variables = no_credentials | {"CDK_OUTDIR": str(folder / "out"), "CDK_DOCKER": "/bin/false"}
    return subprocess.run(
        [sys.executable, "app.py"], cwd=folder, env=variables, capture_output=True, text=True, check=False
    )


def assembly():
    def build(folder):
        shutil.copytree(ROOT / "clusters/example", folder / "clusters/example")
        for name, documents in _CLUSTERS.items():
            (folder / "clusters" / name).mkdir()
            (folder / "clusters" / name / "all.yaml").write_text(as_yaml(*documents))
        result = synthesize(folder, _APP)
        assert result.returncode == 0, result.stdout + result.stderr
        for older in set(folder.parent.glob("test-stacks-*/")) - {folder}:  # each holds a copy of the layer
            shutil.rmtree(older, ignore_errors=True)

    sources = [Path(__file__), ROOT / "requirements.txt", ROOT / "tests/documents.py"]
    sources += [
        file
        for part in ("infra", "layers", "functions", "clusters", "tools/joiner_local")
        for file in (ROOT / part).rglob("*.*")
    ]
    read = (file.read_bytes() for file in sorted(sources) if "__pycache__" not in file.parts)
    return conda.cached("test-stacks", hashlib.sha256(b"".join(read)).hexdigest(), build) / "out"
