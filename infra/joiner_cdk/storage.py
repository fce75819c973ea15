"""The tables, the bucket and the uploaded configuration."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from aws_cdk import Duration, RemovalPolicy, aws_dynamodb, aws_s3, aws_s3_assets
from constructs import Construct

from joiner.model.config.cluster import Config
from joiner.state import bucket, history_table, table
from joiner_cdk.waivers import waive


class Storage(Construct):
    """The DynamoDB tables for Joiner's state and its history, the S3 bucket, and the configuration as an S3 asset."""

    def __init__(self, scope: Construct, id: str, config: Config) -> None:
        super().__init__(scope, id)
        self.table = self._create_table("Table", table.PARTITION_KEY, table.SORT_KEY)
        self.history = self._create_table(
            "History", history_table.PARTITION_KEY, history_table.SORT_KEY, history_table.EXPIRY_ATTRIBUTE
        )
        self.bucket = aws_s3.Bucket(
            self,
            "Bucket",
            block_public_access=aws_s3.BlockPublicAccess.BLOCK_ALL,
            encryption=aws_s3.BucketEncryption.S3_MANAGED,
            enforce_ssl=True,
            lifecycle_rules=[
                aws_s3.LifecycleRule(prefix=bucket.SNAPSHOTS, expiration=Duration.days(30)),
                aws_s3.LifecycleRule(prefix=bucket.REPLAYS, expiration=Duration.days(1)),
            ],
            removal_policy=RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE,
        )
        waive(self.bucket, "S1", "It holds prices and redacted snapshots. Access logs would need a second bucket.")
        # An asset's key is its hash, so a deploy or a rollback switches code and configuration together.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "config.json")
            file.write_bytes(bucket.encode_config(config))
            self.config = aws_s3_assets.Asset(
                self, "Config", path=str(file), asset_hash=hashlib.sha256(file.read_bytes()).hexdigest()
            )

    def _create_table(self, id: str, partition_key: str, sort_key: str, expiry_attribute: str | None = None) -> Any:
        string_type = aws_dynamodb.AttributeType.STRING
        return aws_dynamodb.Table(
            self,
            id,
            partition_key=aws_dynamodb.Attribute(name=partition_key, type=string_type),
            sort_key=aws_dynamodb.Attribute(name=sort_key, type=string_type),
            billing_mode=aws_dynamodb.BillingMode.PAY_PER_REQUEST,
            point_in_time_recovery_specification=aws_dynamodb.PointInTimeRecoverySpecification(
                point_in_time_recovery_enabled=True
            ),
            time_to_live_attribute=expiry_attribute,
            removal_policy=RemovalPolicy.DESTROY,  # the state can be rebuilt from the instances' tags
        )
