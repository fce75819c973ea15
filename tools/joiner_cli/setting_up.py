"""The commands that come before a deploy and after the last one."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from joiner_cli import inputs
from joiner_cli.operating import ClusterOption, RegionOption, reporting_errors
from joiner_cli.output import Output, OutputOption, say

commands = typer.Typer()


@commands.command()
def init(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The EKS cluster.")],
    region: RegionOption = None,
    offline: Annotated[bool, typer.Option("--offline", help="Ask AWS nothing, and write the defaults.")] = False,
) -> None:
    """Write clusters/NAME, and a CDK app where there is none. With credentials, it reads the cluster first."""
    from joiner.aws.clients import AwsError
    from joiner.manifests.schema.base import REGION
    from joiner_cli import deployed, discovery, init, survey

    if not re.fullmatch(r"[0-9A-Za-z][A-Za-z0-9_-]{0,99}", name):
        raise typer.BadParameter("an EKS cluster's name has only letters, digits, '-' and '_'", param_hint="NAME")
    if region and not re.fullmatch(REGION, region):
        raise typer.BadParameter("write a region such as us-east-1", param_hint="--region")
    found = discovery.Discovered({"region": region} if region else {})
    with reporting_errors():
        folder = init.folder_for(Path(), name)
        try:
            found = found if offline else discovery.discover(survey.Survey(deployed.connect(region), name))
        except (deployed.CommandError, AwsError) as error:
            if isinstance(error, AwsError) and error.code == "ResourceNotFoundException":
                fix = "check the name and --region; or give --offline, for one that is yet to be made"
                raise deployed.CommandError(f"this account and region have no EKS cluster {name}; {fix}") from None
            say(f"warning: the cluster was not read, so these are the defaults, with mode: active: {error}")
        for note in found.notes:
            say(f"note: {note}")
        print("\n".join(map(str, init.write(Path(), name, found))))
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
    from joiner.aws.clients import AwsError
    from joiner.kube.transport import KubeError
    from joiner_cli import deployed, smoke_test, survey
    from joiner_cli.account_checks import FAILED, OK, Finding
    from joiner_cli.doctor import Doctor

    results = []

    def report(check: str, found: Finding) -> None:
        results.append({"check": check, **found._asdict()})
        if output is Output.TABLE:
            print(f"{found.status:<8}{check}: {found.finding}" + (f"\n        fix: {found.fix}" if found.fix else ""))

    config = inputs.read([path], None, cluster_name=cluster or Path(path).resolve().name)[0].config if path else None
    if config and cluster not in (None, config.cluster.name):
        raise typer.BadParameter(f"{path} is for the cluster {config.cluster.name}", param_hint="--cluster")
    with reporting_errors():
        joiner, region = None, region or (config.cluster.region if config else None)
        with contextlib.suppress(*([deployed.NotDeployedError] if config and not smoke else [])):
            joiner = deployed.find(config.cluster.name if config else cluster, region)
            config = config or joiner.config
        assert config is not None
        eks = survey.Survey(deployed.connect(region), config.cluster.name)
        say(f"Checking {eks.cluster['arn']}" + ("" if joiner else ", which has no Joiner yet"))
        for check, found in Doctor(
            eks, config, joiner, (joiner.clock if joiner else deployed.SystemClock()).now()
        ).examine():
            report(check, found)
    if smoke and joiner:
        try:
            for step, shown in smoke_test.Smoke(eks, joiner, say).run(smoke_image):
                report(f"smoke, {step}", Finding(OK, shown))
        except (deployed.CommandError, AwsError, KubeError) as error:
            report("smoke", Finding(FAILED, str(error), "see the checks above, and joiner status for its node"))
    is_well = all(each["status"] != FAILED for each in results)
    if output is Output.JSON:
        print(json.dumps({"ok": is_well, "checks": results}, indent=2))
    raise typer.Exit(0 if is_well else 1)


@commands.command()
def rbac(
    paths: Annotated[
        list[str] | None, typer.Argument(help="A cluster's folder, to add the Roles that its policies need.")
    ] = None,
) -> None:
    """Print Joiner's roles, for a Cluster with `rbac: manual`."""
    import yaml

    from joiner.kube import namespace_rbac
    from joiner.workflows.setup import rbac_yaml

    rules = namespace_rbac.rules_by_namespace(inputs.read(paths, None)[0].config.cluster) if paths else {}
    print(rbac_yaml(), end="")
    for document in namespace_rbac.documents(rules):
        print(f"---\n{yaml.safe_dump(document, sort_keys=False)}", end="")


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
            what = "Evict every pod from Joiner's nodes and end them" if drain else "Stop Joiner"
            typer.confirm(f"{what}, in the cluster {joiner.settings.cluster}?", abort=True, err=True)
        left = uninstall.uninstall(joiner, drain, say)
    print(
        f"Joiner is stopped, and {left} of its node(s) keep running. Now run cdk destroy; or joiner resume, to go back."
    )
