"""The Lambda functions, their shared layer and their dead-letter queue."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from aws_cdk import Duration, RemovalPolicy, Stack, aws_iam, aws_lambda, aws_logs, aws_sqs, aws_ssm
from constructs import Construct

from joiner.model.config.cluster import Cluster
from joiner.workflows.runtime.runtime import SETTINGS_PATH, Settings
from joiner_cdk.storage import Storage
from joiner_cdk.waivers import waive
from joiner_functions.routes import deployed_functions
from joiner_local import layer


class Functions(Construct):
    """The cluster's Lambda functions, each with a log group and a role. `by_name` holds the functions."""

    def __init__(
        self, scope: Construct, id: str, cluster: Cluster, storage: Storage, bus: Any, profile_prefix: str
    ) -> None:
        super().__init__(scope, id)
        runtime = getattr(aws_lambda.Runtime, "PYTHON_" + layer.PYTHON.replace(".", "_"))
        arm64 = aws_lambda.Architecture.ARM_64
        shared_layer = aws_lambda.LayerVersion(
            self, "Layer", code=_code(layer.layer()), compatible_runtimes=[runtime], compatible_architectures=[arm64]
        )
        settings = Settings(
            cluster=cluster.name,
            table=storage.table.table_name,
            bucket=storage.bucket.bucket_name,
            bus=bus.event_bus_name,
            config_bucket=storage.config.s3_bucket_name,
            config_key=storage.config.s3_object_key,
            profile_prefix=profile_prefix,
            shadow=cluster.shadow,
            history_table=storage.history.table_name,
        )
        self._settings = settings
        deployment = cluster.deployment
        environment = {name: value for name, value in _as_strings(settings).items() if value}
        self.dead_letters = aws_sqs.Queue(
            self,
            "DeadLetters",
            encryption=aws_sqs.QueueEncryption.SQS_MANAGED,
            enforce_ssl=True,
            retention_period=Duration.days(14),
        )
        waive(self.dead_letters, "SQS3", "This is the dead-letter queue.")
        waive(
            self, "L1", "The layer's wheels and bytecode are built for one Python version, which is pinned with them."
        )
        handlers = layer.handlers()
        self.by_name: dict[str, Any] = {}
        self._existing_roles: dict[str, Any] = {}  # by function
        for name, function in deployed_functions(cluster).items():
            title = name.capitalize()
            logs = aws_logs.LogGroup(
                self, f"{title}Logs", retention=aws_logs.RetentionDays.ONE_MONTH, removal_policy=RemovalPolicy.DESTROY
            )
            logs.node.default_child.retention_in_days = deployment.log_retention_days
            if role_arn := deployment.function_roles.get(name):
                role = aws_iam.Role.from_role_arn(self, f"{title}ExistingRole", role_arn)
                self._existing_roles[name] = role
            else:
                role = aws_iam.Role(self, f"{title}Role", assumed_by=aws_iam.ServicePrincipal("lambda.amazonaws.com"))
            logs.grant_write(role)
            self.by_name[name] = aws_lambda.Function(
                self,
                title,
                description=f"Joiner's {name}, for the EKS cluster {cluster.name}",
                code=_code(handlers),
                handler=f"joiner_functions.{name}.handler",
                runtime=runtime,
                architecture=arm64,
                layers=[shared_layer],
                memory_size=function.memory_mb,
                timeout=Duration.seconds(function.timeout_seconds),
                environment=environment,
                role=role,
                log_group=logs,
                # Two inputs must stay out of the queue: audit's holds whole pods, and setup's holds a signed URL.
                # A failure of export has an alarm of its own.
                dead_letter_queue=None if name in ("audit", "setup", "export") else self.dead_letters,
                # The next tick is as good as a retry, and a retried watch would only overlap the next watch.
                retry_attempts=0 if function.on_tick else 2,
                max_event_age=Duration.minutes(1 if function.on_tick else 10),
            )

    def attach_policies_to_existing_roles(self) -> None:
        """Moves the rights of each existing role from the CDK's inline policy to managed policies. Call it last.

        Stacks may share a role. Their inline policies would have the same name and overwrite each other, and under
        different names they could pass IAM's limit of 10 KB for a role. CloudFormation names each managed policy.
        """
        for name, role in self._existing_roles.items():
            (inline,) = [child for child in role.node.children if isinstance(child, aws_iam.Policy)]
            role.node.try_remove_child(inline.node.id)
            # A managed policy holds only 6 KB, and EC2's statements are about half of the longest policy.
            by_policy = defaultdict(list)
            for statement in map(aws_iam.PolicyStatement.from_json, inline.document.to_json()["Statement"]):
                is_for_ec2 = statement.actions[0].startswith("ec2:")
                by_policy["Ec2" if is_for_ec2 else "Other"].append(statement)
            for services, statements in by_policy.items():
                policy_id = f"{name.capitalize()}{services}Policy"
                policy = aws_iam.ManagedPolicy(self, policy_id, statements=statements, roles=[role])
                self.by_name[name].node.add_dependency(policy)

    def publish_settings(self, **additions: str) -> None:
        """Stores the functions' settings, with `additions`, in the SSM parameter that the joiner command reads."""
        aws_ssm.StringParameter(
            self,
            "Settings",
            parameter_name=f"{SETTINGS_PATH}/{self._settings.cluster}",
            description="Where the joiner command finds this cluster's table, bucket and bus",
            string_value=Stack.of(self).to_json_string(
                _as_strings(msgspec.structs.replace(self._settings, **additions))
            ),
        )


def _as_strings(settings: Settings) -> dict[str, str]:
    """Returns the settings with every value as a string, as environment variables require."""
    return {
        name: value if isinstance(value, str) else str(value).lower()
        for name, value in msgspec.to_builtins(settings).items()
    }


def _code(folder: Path) -> Any:
    return aws_lambda.Code.from_asset(str(folder), asset_hash=folder.name)  # the name is already a content hash
