"""Finds a deployed Joiner, or a sandbox, from the SSM parameter that its stack writes.

Only AWS credentials are needed.
"""

from collections.abc import Callable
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
    """An expected failure of a command. The message is for the user, and says what to do."""


class NotDeployedError(CommandError):
    """The account and region have no Joiner, or none for the named cluster."""


@dataclass(frozen=True)
class Deployed:
    """The Joiner of one cluster, reached with the user's credentials."""

    aws: Aws
    settings: Settings
    clock: SystemClock

    @property
    def file_config(self) -> Config:
        """The configuration that was deployed from the cluster's folder. Each use reads it from S3."""
        return bucket.read_config(self.aws, self.settings.config_bucket, self.settings.config_key)

    @property
    def config(self) -> Config:
        """The configuration in force: the deployed files, with any live pools as the last pass read them."""
        file_config = self.file_config
        if not file_config.cluster.live_pools:
            return file_config
        return bucket.read_live_pools(self.aws, self.settings.bucket).merged_with(file_config)

    @property
    def table(self) -> Table:
        return Table(self.aws, self.settings.table, self.clock)

    def check_pool_exists(self, pool: str, warn: Callable[[str], None]) -> None:
        """Raises CommandError for an unknown pool, because a misspelt name would match nothing.

        A pool that has been removed from the configuration counts as known while it still has nodes.
        """
        try:
            config = self.config
        except bucket.ConfigError as error:
            warn(f"the pool's name is not checked: {error}")
            return
        names = {configured.name for configured in config.pools}
        if pool not in names and pool not in (claim.pool for claim in self.table.read().claims):
            hint = did_you_mean(pool, names) or f"; its pools are {', '.join(sorted(names)) or 'none'}"
            raise CommandError(f"the cluster {self.settings.cluster} has no pool {pool}{hint}")


def connect(region: str | None) -> Aws:
    """Returns AWS clients with the user's credentials, for `region` or else for the configured region."""
    try:
        aws = Aws(boto3.Session(region_name=region))
    except BotoCoreError as error:
        raise CommandError(str(error)) from None
    if not aws.region:
        raise CommandError("no AWS region is set; give --region, or set AWS_REGION")
    return aws


def find(cluster: str | None, region: str | None) -> Deployed:
    """Returns the Joiner of the named cluster or, with no name, the only Joiner in the account and region."""
    aws = connect(region)
    settings_by_cluster = stored_settings(aws)
    names = sorted(settings_by_cluster)
    if cluster is None and len(names) > 1:
        raise CommandError(f"several clusters have Joiner here; give --cluster with one of {', '.join(names)}")
    name = names[0] if cluster is None else cluster
    if name not in names:
        hint = did_you_mean(name, settings_by_cluster) or f"; it is deployed for {', '.join(names)}"
        raise NotDeployedError(f"Joiner is not deployed for the cluster {name} in {aws.region}{hint}")
    return from_settings(aws, name, settings_by_cluster[name])


def stored_settings(aws: Aws) -> dict[str, str]:
    """Returns the settings of each Joiner in the account and region as JSON, by cluster. Raises if there is none."""
    parameters = aws.collect("ssm", "get_parameters_by_path", "Parameters", Path=SETTINGS_PATH)
    if not parameters:
        raise NotDeployedError(
            f"Joiner is not deployed in {aws.region} of this account; check the credentials and --region"
        )
    return {parameter["Name"].rpartition("/")[2]: parameter["Value"] for parameter in parameters}


def from_settings(aws: Aws, cluster: str, stored: str) -> Deployed:
    try:
        settings = msgspec.json.decode(stored, type=Settings, strict=False)
    except msgspec.DecodeError as error:
        raise CommandError(f"cannot read the parameter {SETTINGS_PATH}/{cluster} ({error}); deploy again") from None
    return Deployed(aws, settings, SystemClock())
