"""The commands for setting Joiner up and taking it down: init, doctor, rbac, template and uninstall."""

import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from joiner_cli import inputs
from joiner_cli.commands.errors import reporting_errors
from joiner_cli.commands.options import ClusterOption, Output, OutputOption, RegionOption
from joiner_cli.output import say, show, warn

if TYPE_CHECKING:
    from joiner_cli.deployed import Deployed

commands = typer.Typer()

_SECRETS_NOTE = "note: shadow mode reads the cluster through a policy that covers Secrets; rbac: manual avoids that"
_TEMPLATE_OUT = Path("template.out")
_EKS_CLUSTER_NAME = r"[0-9A-Za-z][A-Za-z0-9_-]{0,99}"


@commands.command()
def init(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The EKS cluster.")],
    region: RegionOption = None,
    offline: Annotated[bool, typer.Option("--offline", help="Ask AWS nothing, and write the defaults.")] = False,
) -> None:
    """Write clusters/NAME, and a CDK app where there is none. With credentials, it reads the cluster first."""
    from joiner.aws.clients import AwsError
    from joiner.model.k8s.labels import REGION_PATTERN
    from joiner_cli import deployed, discovery, eks_cluster, init

    if not re.fullmatch(_EKS_CLUSTER_NAME, name):
        raise typer.BadParameter("an EKS cluster's name has only letters, digits, '-' and '_'", param_hint="NAME")
    if region and not re.fullmatch(REGION_PATTERN, region):
        raise typer.BadParameter("write a region such as us-east-1", param_hint="--region")
    discovered = discovery.Discovered({"region": region} if region else {})
    with reporting_errors():
        folder = init.folder_for(Path(), name)
        try:
            if not offline:
                discovered = discovery.discover(eks_cluster.EksCluster(deployed.connect(region), name))
        except (deployed.CommandError, AwsError) as error:
            if isinstance(error, AwsError) and error.code == "ResourceNotFoundException":
                fix = "check the name and --region; or give --offline, for one that is yet to be made"
                raise deployed.CommandError(f"this account and region have no EKS cluster {name}; {fix}") from None
            warn(f"the cluster was not read, so these are the defaults, with mode: active: {error}")
        for note in discovered.notes:
            say(f"note: {note}")
        if discovered.spec.get("mode") == "shadow":
            say(_SECRETS_NOTE)
        written = init.write(Path(), name, discovered)
        print("\n".join(map(str, written)))
    say(f"Next: joiner doctor {folder}; then npx aws-cdk deploy joiner-{folder.name}")


@commands.command()
def doctor(
    path: Annotated[
        str | None, typer.Argument(metavar="[PATH]", help="A cluster's folder. Default: what is deployed.")
    ] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Also launch one tainted node, and remove it.")] = False,
    smoke_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="What its pod runs.")
    ] = "registry.k8s.io/pause:3.10",
    cluster: ClusterOption = None,
    region: RegionOption = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Check the cluster and the account, and print each fix."""
    from joiner_cli import deployed, doctor, eks_cluster
    from joiner_cli.account_checks import FAILED, Finding

    results = []

    def report(check: str, result: Finding) -> None:
        results.append({"check": check, **result._asdict()})
        if output is Output.TABLE:
            show(f"{result.status:<8}{check}: {result.finding}")
            if result.fix:
                show(f"        fix: {result.fix}")

    config = None
    if path:
        config = inputs.read([path], cluster_name=cluster or Path(path).resolve().name).manifests.config
        if cluster not in (None, config.cluster.name):
            raise typer.BadParameter(f"{path} is for the cluster {config.cluster.name}", param_hint="--cluster")
        cluster = config.cluster.name
        region = region or config.cluster.region
    with reporting_errors():
        # A folder can be checked before its first deploy, but the smoke test needs the deployed functions.
        joiner = _find_deployed(cluster, region, required=config is None or smoke)
        if config is None:
            assert joiner is not None
            config = joiner.config
        eks = eks_cluster.EksCluster(deployed.connect(region), config.cluster.name)
        say(f"Checking {eks.description['arn']}" + ("" if joiner else ", which has no Joiner yet"))
        clock = joiner.clock if joiner else deployed.SystemClock()
        for check, result in doctor.Doctor(eks, config, joiner, clock.now()).run_checks():
            report(check, result)
    if smoke and joiner:
        for check, result in doctor.run_smoke_test(eks, joiner, smoke_image, say):
            report(check, result)
    passed = all(row["status"] != FAILED for row in results)
    if output is Output.JSON:
        print(json.dumps({"ok": passed, "checks": results}, indent=2))
    raise typer.Exit(0 if passed else 1)


@commands.command()
def rbac(
    paths: Annotated[
        list[str] | None, typer.Argument(help="A cluster's folder, to add the roles that its settings need.")
    ] = None,
) -> None:
    """Print Joiner's roles, for a Cluster with `rbac: manual`."""
    import yaml

    from joiner.kube import namespace_rbac
    from joiner.workflows.setup import rbac_yaml

    cluster = inputs.read(paths).manifests.config.cluster if paths else None
    rules = namespace_rbac.rules_by_namespace(cluster) if cluster else {}
    print(rbac_yaml(cluster.binds_pods, only_reads=cluster.shadow) if cluster else rbac_yaml(), end="")
    for document in namespace_rbac.documents(rules):
        print(f"---\n{yaml.safe_dump(document, sort_keys=False)}", end="")


@commands.command()
def template(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A cluster's folder.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the template and its assets go.")] = _TEMPLATE_OUT,
) -> None:
    """Write the stack as a plain CloudFormation template with its assets, for Terraform or the AWS CLI."""
    from joiner_cli.deployed import CommandError
    from joiner_local.conda import SetupError

    folder = Path(os.path.abspath(path))
    with reporting_errors():
        if not folder.is_dir():
            raise CommandError(f"{path} is not a folder; give a cluster's folder, such as clusters/prod")
        if out.resolve().is_relative_to(folder.resolve()):
            raise CommandError(f"{out} is inside {path}, where the template would be read as a manifest")
        try:
            from joiner_cdk import autoscaler, stacks, template

            if not re.fullmatch(stacks.FOLDER_NAME, folder.name):
                raise CommandError(f"{folder.name} names the stack, so use only letters, digits and '-'")
            template.write(folder, out)
        except SetupError as error:
            raise CommandError(str(error)) from None
        except OSError as error:
            raise CommandError(f"cannot write {error.filename or out}: {error.strerror}") from None
    cluster = autoscaler.read_folder(folder).cluster
    if cluster.shadow and cluster.deployment.applies_rbac:
        say(_SECRETS_NOTE)
    print(out / template.TEMPLATE, out / template.ASSETS, sep="\n")
    say(
        f"Next: copy the assets to a bucket, and create or update the stack joiner-{folder.name}; see docs/deploying.md"
    )


@commands.command()
def uninstall(
    drain: Annotated[bool, typer.Option("--drain", help="Drain and end every node of Joiner's first.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, on a terminal.")] = False,
    cluster: ClusterOption = None,
    region: RegionOption = None,
) -> None:
    """Stop Joiner and take its taints and finalizers off the nodes, ready for cdk destroy."""
    from joiner_cli import deployed, uninstall

    with reporting_errors():
        joiner = deployed.find(cluster, region)
        if sys.stdin.isatty() and not yes:
            action = "Evict every pod from Joiner's nodes and end them" if drain else "Stop Joiner"
            typer.confirm(f"{action}, in the cluster {joiner.settings.cluster}?", abort=True, err=True)
        still_running = uninstall.uninstall(joiner, drain, say)
    print(
        f"Joiner is stopped, and {still_running} of its node(s) keep running. "
        "Now run cdk destroy; or joiner resume, to go back."
    )


def _find_deployed(cluster: str | None, region: str | None, required: bool) -> "Deployed | None":
    """Returns the deployed Joiner. If there is none, raises when `required`, and otherwise returns None."""
    from joiner_cli import deployed

    try:
        return deployed.find(cluster, region)
    except deployed.NotDeployedError:
        if required:
            raise
        return None
