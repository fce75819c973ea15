"""Finding a deployed Joiner, or a sandbox, with nothing but AWS credentials."""

from dataclasses import dataclass

import boto3
import msgspec
from botocore.exceptions import BotoCoreError

from joiner.aws.clients import Aws
from joiner.manifests.findings import did_you_mean
from joiner.model.config.cluster import Config
from joiner.state import bucket
from joiner.state.table import Table
from joiner.workflows.runtime.runtime import SETTINGS_PATH, Settings
from joiner_functions.wiring import SystemClock as SystemClock


class CommandError(Exception):
    """Its message is for the user, and says what to do."""


class NotDeployedError(CommandError):
    pass


@dataclass(frozen=True)
class Deployed:
    aws: Aws
    settings: Settings
    clock: SystemClock

    @property
    def files(self) -> Config:
        return bucket.read_config(self.aws, self.settings.config_bucket, self.settings.config_key)

    @property
    def config(self) -> Config:
        """With the cluster's own pools, as the last pass read them."""
        files = self.files
        return bucket.read_live(self.aws, self.settings.bucket).over(files) if files.cluster.live_pools else files

    @property
    def table(self) -> Table:
        return Table(self.aws, self.settings.table, self.clock)


def connect(region: str | None) -> Aws:
    try:
        aws = Aws(boto3.Session(region_name=region))
    except BotoCoreError as error:
        raise CommandError(str(error)) from None
    if not aws.region:
        raise CommandError("no AWS region is set; give --region, or set AWS_REGION")
    return aws


def find(cluster: str | None, region: str | None) -> Deployed:
    """With no name, the one cluster that has Joiner in the account and region."""
    aws = connect(region)
    parameters = aws.collect("ssm", "get_parameters_by_path", "Parameters", Path=SETTINGS_PATH)
    found = {each["Name"].rpartition("/")[2]: each["Value"] for each in parameters}
    if not found:
        raise NotDeployedError(
            f"Joiner is not deployed in {aws.region} of this account; check the credentials and --region"
        )
    if cluster is None and len(found) > 1:
        raise CommandError(f"several clusters have Joiner here; give --cluster with one of {', '.join(sorted(found))}")
    if (name := next(iter(found)) if cluster is None else cluster) not in found:
        hint = did_you_mean(name, found) or f"; it is deployed for {', '.join(sorted(found))}"
        raise NotDeployedError(f"Joiner is not deployed for the cluster {name} in {aws.region}{hint}")
    try:
        return Deployed(aws, msgspec.json.decode(found[name], type=Settings, strict=False), SystemClock())
    except msgspec.DecodeError as error:
        raise CommandError(f"cannot read the parameter {SETTINGS_PATH}/{name} ({error}); deploy again") from None
