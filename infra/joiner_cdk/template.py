"""Joiner's stack as a plain CloudFormation template with its assets, for accounts that have no CDK bootstrap."""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path

from aws_cdk import App, CfnParameter, CliCredentialsStackSynthesizer

from joiner_cdk.stacks import add_stack

TEMPLATE = "template.json"
ASSETS = "assets"
_KEY_PREFIX = "joiner/"
_ZIP_DATE = (1980, 1, 1, 0, 0, 0)


def write(folder: Path, out: Path) -> None:
    """Writes the stack of a cluster's folder to `out`: the template, and each asset under its key in the bucket.

    The resources have the logical ids that `cdk deploy` gives them, so a stack can change from one way to the other.
    """
    with tempfile.TemporaryDirectory() as assembly:
        app = App(outdir=assembly, analytics_reporting=False)
        synthesizer = CliCredentialsStackSynthesizer(
            file_assets_bucket_name="${AssetBucket}", bucket_prefix=_KEY_PREFIX
        )
        stack = add_stack(app, folder, synthesizer)
        CfnParameter(
            stack,
            "AssetBucket",
            description=f"The S3 bucket, in this region, that holds the contents of the folder {ASSETS}",
            allowed_pattern="[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]",
        )
        app.synth()

        manifest = json.loads(Path(assembly, f"{stack.artifact_id}.assets.json").read_text())
        for asset in manifest["files"].values():
            source = asset["source"]
            if source["path"] == stack.template_file:
                continue
            (destination,) = asset["destinations"].values()
            target = out / ASSETS / destination["objectKey"]
            target.parent.mkdir(parents=True, exist_ok=True)
            if source["packaging"] == "zip":
                _zip(Path(assembly, source["path"]), target)
            else:
                shutil.copyfile(Path(assembly, source["path"]), target)
        shutil.copyfile(Path(assembly, stack.template_file), out / TEMPLATE)


def _zip(folder: Path, target: Path) -> None:
    """Zips a folder with fixed dates and modes, so that Terraform sees no change where there is none."""
    with zipfile.ZipFile(target, "w") as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(file.relative_to(folder).as_posix(), _ZIP_DATE)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
