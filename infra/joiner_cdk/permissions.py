"""The IAM policy of each function.

Every action that changes EC2 is scoped to this cluster's ownership tag, and none is granted in shadow mode.
"""

from functools import partial
from typing import Any

from aws_cdk import Stack, aws_iam

from joiner.aws import tags
from joiner.model.config.cluster import Config
from joiner.model.config.deployment import Otlp
from joiner.state import bucket
from joiner_cdk.functions import Functions
from joiner_cdk.storage import Storage
from joiner_cdk.waivers import waive_wildcards

_PLANNING_READS = (
    *("ec2:DescribeSubnets", "ec2:DescribeSecurityGroups", "ec2:DescribeImages", "ec2:DescribePlacementGroups"),
    *("ec2:DescribeInstanceTypes", "ec2:DescribeInstanceTypeOfferings", "ec2:DescribeCapacityReservations"),
)
_TABLE_ACTIONS = ("Scan", "Query", "GetItem", "PutItem", "DeleteItem", "UpdateItem", "ConditionCheckItem")
_KEY_ACTIONS = ("Decrypt", "DescribeKey", "GenerateDataKeyWithoutPlaintext", "ReEncryptFrom", "ReEncryptTo")
# By service, the reason that cdk-nag is given for a wildcard in a resource.
_WILDCARD_REASONS = {
    "ec2": "Describe calls take no resource, and the rest have no id before a launch, so ownership tags scope them.",
    "arc-zonal-shift": "It takes no resource, so a condition names the cluster.",
    "pricing": "The Pricing API takes no resource.",
    "s3": "Objects in the stack's own bucket.",
    "ssm": "AWS's public parameters, which name its images.",
    "iam": "The spot service-linked role; and a node role, whose path or name the manifests may not give.",
}
# The EC2 resource types that a launch creates, and the types that a launch only refers to.
_CREATED_BY_LAUNCH = ("fleet", "instance", "volume", "network-interface", "launch-template", "spot-instances-request")
_USED_BY_LAUNCH = ("security-group", "subnet", "placement-group", "capacity-reservation")

_DECIDERS = "provision interrupt consolidate"  # the functions that use the table and may terminate instances
_PLANNERS = "provision consolidate"  # the functions that plan and launch nodes


def grant(functions: Functions, config: Config, storage: Storage, bus: Any, node_roles: list[str]) -> None:
    """Adds the statements that each function needs to the function's role. `node_roles` are ARNs to pass to EC2."""
    _grant_own_resources(functions, storage, bus)
    _grant_reads(functions, config)
    if config.cluster.deployment.otlp:
        _grant_export(functions, storage, config.cluster.deployment.otlp)
    if not config.cluster.shadow:
        _allow(functions, _DECIDERS, ["dynamodb:PutItem"], [storage.history.table_arn])
        _grant_changes(functions, config, node_roles)


def _grant_own_resources(functions: Functions, storage: Storage, bus: Any) -> None:
    """Grants the use of the stack's own bus, table, bucket and configuration."""
    allow = partial(_allow, functions)
    allow(f"{_DECIDERS} watch audit", ["events:PutEvents"], [bus.event_bus_arn])
    allow(_DECIDERS, [f"dynamodb:{action}" for action in _TABLE_ACTIONS], [storage.table.table_arn])
    allow(
        "setup",
        [f"dynamodb:{verb}" for verb in ("GetItem", "PutItem", "UpdateItem", "Query")],
        [storage.table.table_arn],
    )
    allow(_PLANNERS, ["s3:GetObject", "s3:PutObject"], [storage.bucket.arn_for_objects("*")])
    allow(_DECIDERS, ["s3:GetObject"], [storage.config.bucket.arn_for_objects(storage.config.s3_object_key)])
    # Without ListBucket, S3 reports a missing object as forbidden.
    allow(_PLANNERS, ["s3:ListBucket"], [storage.bucket.bucket_arn])


def _grant_reads(functions: Functions, config: Config) -> None:
    """Grants what reads the account."""
    allow = partial(_allow, functions)
    stack = Stack.of(functions)
    in_region = {"StringEquals": {"aws:RequestedRegion": stack.region}}
    cluster_arn = stack.format_arn(service="eks", resource="cluster", resource_name=config.cluster.name)
    allow(f"{_DECIDERS} watch setup", ["eks:DescribeCluster"], [cluster_arn])
    allow(f"{_DECIDERS} setup", ["ec2:DescribeInstances"], ["*"], in_region)
    allow(_PLANNERS, _PLANNING_READS, ["*"], in_region)
    if config.cluster.follows_zonal_shift:
        this_cluster = {"StringEquals": {"arc-zonal-shift:ResourceIdentifier": cluster_arn}}
        allow(_PLANNERS, ["arc-zonal-shift:GetManagedResource"], ["*"], this_cluster)
    allow(_PLANNERS, ["ssm:GetParameters"], _parameter_arns(stack, config))
    allow("consolidate", ["pricing:GetProducts"], ["*"])
    housekeeping = ["ec2:DescribeSpotPriceHistory", "ec2:DescribeLaunchTemplates", "ec2:DescribeInstanceStatus"]
    allow("consolidate", housekeeping, ["*"], in_region)


def _grant_export(functions: Functions, storage: Storage, otlp: Otlp) -> None:
    allow = partial(_allow, functions, "export")
    own_object = storage.bucket.arn_for_objects(bucket.EXPORT_STATE_KEY)
    config_object = storage.config.bucket.arn_for_objects(storage.config.s3_object_key)
    allow(["s3:GetObject"], [own_object, storage.bucket.arn_for_objects(bucket.GAUGES_KEY), config_object])
    allow(["s3:PutObject"], [own_object])
    allow(["s3:ListBucket"], [storage.bucket.bucket_arn])
    allow(["dynamodb:Query"], [storage.history.table_arn])
    if name := otlp.headers_parameter.lstrip("/"):
        arn = Stack.of(functions).format_arn(service="ssm", resource="parameter", resource_name=name)
        allow(["ssm:GetParameter"], [arn])


def _grant_changes(functions: Functions, config: Config, node_roles: list[str]) -> None:
    """Grants what changes the account: launching and terminating instances, and what those need."""
    allow = partial(_allow, functions)
    stack = Stack.of(functions)
    has_cluster_tag = {"StringEquals": {f"aws:ResourceTag/{tags.CLUSTER}": config.cluster.name}}
    requests_cluster_tag = {f"aws:RequestTag/{tags.CLUSTER}": config.cluster.name}
    allow(_DECIDERS, ["ec2:TerminateInstances"], _ec2_arns(stack, "instance"), has_cluster_tag)
    if config.cluster.standby:
        allow("provision", ["ec2:StartInstances"], _ec2_arns(stack, "instance"), has_cluster_tag)
    # Even without standby nodes, as a deploy that removes the setting may leave some that are still running.
    allow("consolidate", ["ec2:StopInstances"], _ec2_arns(stack, "instance"), has_cluster_tag)
    allow("consolidate", ["ec2:DeleteLaunchTemplate"], _ec2_arns(stack, "launch-template"), has_cluster_tag)

    launch_actions = ["ec2:CreateFleet", "ec2:RunInstances"]  # a fleet runs instances with its caller's rights
    create_actions = [*launch_actions, "ec2:CreateLaunchTemplate"]
    allow(
        _PLANNERS,
        launch_actions,
        [*_ec2_arns(stack, *_USED_BY_LAUNCH), *_ec2_arns(stack, "image", "snapshot", account="")],
    )
    allow(_PLANNERS, launch_actions, _ec2_arns(stack, "launch-template"), has_cluster_tag)
    allow(_PLANNERS, create_actions, _ec2_arns(stack, *_CREATED_BY_LAUNCH), {"StringEquals": requests_cluster_tag})
    at_creation = {"ec2:CreateAction": [action.removeprefix("ec2:") for action in create_actions]}
    allow(
        _PLANNERS,
        ["ec2:CreateTags"],
        _ec2_arns(stack, *_CREATED_BY_LAUNCH),
        {"StringEquals": requests_cluster_tag | at_creation},
    )
    spot_role = stack.format_arn(
        service="iam", region="", resource="role", resource_name="aws-service-role/spot.amazonaws.com/*"
    )
    allow(
        f"{_PLANNERS} setup",
        ["iam:CreateServiceLinkedRole"],
        [spot_role],
        {"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}},
    )
    if node_roles:
        to_ec2 = {"StringEquals": {"iam:PassedToService": ["ec2.amazonaws.com", "ec2.amazonaws.com.cn"]}}
        allow(_PLANNERS, ["iam:PassRole"], node_roles, to_ec2)

    # The KMS keys of encrypted volumes. Of the keys that node classes name, only key ARNs can go in a policy.
    class_keys = (
        device.ebs.get("KmsKeyId", "") for node_class in config.classes.values() for device in node_class.block_devices
    )
    if keys := sorted({*config.cluster.deployment.ebs_keys, *(key for key in class_keys if ":key/" in key)}):
        through_ec2 = {"StringEquals": {"kms:ViaService": f"ec2.{stack.region}.amazonaws.com"}}
        allow(_PLANNERS, [f"kms:{action}" for action in _KEY_ACTIONS], keys, through_ec2)
        allow(_PLANNERS, ["kms:CreateGrant"], keys, {"Bool": {"kms:GrantIsForAWSResource": "true"}})


def _allow(
    functions: Functions, function_names: str, actions: Any, resources: list[str], conditions: object = None
) -> None:
    """Allows actions of a single service to the functions, whose names are separated by spaces."""
    service = next(iter(actions)).partition(":")[0]
    if reason := _WILDCARD_REASONS.get(service):
        waive_wildcards(functions, resources, reason)
    for name in function_names.split():
        statement = aws_iam.PolicyStatement(actions=list(actions), resources=resources, conditions=conditions)
        functions.by_name[name].add_to_role_policy(statement)


def _ec2_arns(stack: Any, *resource_types: str, account: str = "*") -> list[str]:
    """Returns a wildcard ARN for each type, in any account, since a shared VPC's subnets have another owner."""
    return [
        stack.format_arn(service="ec2", account=account, resource=resource_type, resource_name="*")
        for resource_type in resource_types
    ]


def _parameter_arns(stack: Any, config: Config) -> list[str]:
    """Returns the ARNs of the SSM parameters that can name images: AWS's public parameters, and those configured."""

    def arn(name: str, **fields: str) -> str:
        return str(stack.format_arn(service="ssm", resource="parameter", resource_name=name.lstrip("/"), **fields))

    names = sorted(
        {
            term.ssm_parameter
            for node_class in config.classes.values()
            for term in node_class.images
            if term.ssm_parameter
        }
        | set(config.cluster.deployment.live_parameters)
    )
    # A name may end in ":version" or ":label", which is not part of the ARN.
    configured = [
        ":".join(name.split(":")[:6]) if name.startswith("arn:") else arn(name.partition(":")[0]) for name in names
    ]
    return [arn("aws/service/*", account=""), *configured]
