"""What each function may do in AWS. Whatever changes EC2 is scoped to this cluster's ownership tag."""

from typing import Any

from aws_cdk import Stack, aws_iam

from joiner.aws import tags
from joiner.model.config.cluster import Config
from joiner_cdk.functions import Functions
from joiner_cdk.storage import Storage
from joiner_cdk.waivers import waive_wildcards

_PLANNING_READS = (
    *("ec2:DescribeSubnets", "ec2:DescribeSecurityGroups", "ec2:DescribeImages", "ec2:DescribePlacementGroups"),
    *("ec2:DescribeInstanceTypes", "ec2:DescribeInstanceTypeOfferings", "ec2:DescribeCapacityReservations"),
)
_TABLE_ACTIONS = ("Scan", "Query", "GetItem", "PutItem", "DeleteItem", "UpdateItem", "ConditionCheckItem")
_KEY_ACTIONS = ("Decrypt", "DescribeKey", "GenerateDataKeyWithoutPlaintext", "ReEncryptFrom", "ReEncryptTo")
_WHY_WILDCARDS = {
    "ec2": "Describe calls take no resource, and the rest have no id before a launch, so ownership tags scope them.",
    "arc-zonal-shift": "It takes no resource, so a condition names the cluster.",
    "pricing": "The Pricing API takes no resource.",
    "s3": "Objects in the stack's own bucket.",
    "ssm": "AWS's public parameters, which name its images.",
    "iam": "The spot service-linked role; and a node role, whose path or name the manifests may not give.",
}
_CREATED = ("fleet", "instance", "volume", "network-interface", "launch-template", "spot-instances-request")
_USED = ("security-group", "subnet", "placement-group", "capacity-reservation")


def grant(functions: Functions, config: Config, storage: Storage, bus: Any, node_roles: list[str]) -> None:
    stack, cluster = Stack.of(functions), config.cluster.name
    here = {"StringEquals": {"aws:RequestedRegion": stack.region}}
    owned = {"StringEquals": {f"aws:ResourceTag/{tags.CLUSTER}": cluster}}
    tagged = {f"aws:RequestTag/{tags.CLUSTER}": cluster}

    def allow(names: str, actions: Any, resources: list[str], conditions: object = None) -> None:
        if why := _WHY_WILDCARDS.get(next(iter(actions)).partition(":")[0]):
            waive_wildcards(functions, resources, why)
        for name in names.split():
            statement = aws_iam.PolicyStatement(actions=list(actions), resources=resources, conditions=conditions)
            functions.by_name[name].add_to_role_policy(statement)

    def ec2(*kinds: str, account: str = "*") -> list[str]:
        """Any account, as a shared VPC's subnets belong to another."""
        return [stack.format_arn(service="ec2", account=account, resource=kind, resource_name="*") for kind in kinds]

    deciders = "provision interrupt consolidate"
    allow(f"{deciders} watch audit", ["events:PutEvents"], [bus.event_bus_arn])
    cluster_arn = stack.format_arn(service="eks", resource="cluster", resource_name=cluster)
    allow(f"{deciders} watch setup", ["eks:DescribeCluster"], [cluster_arn])
    allow(deciders, [f"dynamodb:{action}" for action in _TABLE_ACTIONS], [storage.table.table_arn])
    allow("setup", [f"dynamodb:{verb}Item" for verb in ("Get", "Put", "Update")], [storage.table.table_arn])
    allow(f"{deciders} setup", ["ec2:DescribeInstances"], ["*"], here)
    allow(deciders, ["ec2:TerminateInstances"], ec2("instance"), owned)

    planners = "provision consolidate"
    allow(planners, _PLANNING_READS, ["*"], here)
    if config.cluster.follows_zonal_shift:
        its_own = {"StringEquals": {"arc-zonal-shift:ResourceIdentifier": cluster_arn}}
        allow(planners, ["arc-zonal-shift:GetManagedResource"], ["*"], its_own)
    allow(planners, ["ssm:GetParameters"], _parameter_arns(stack, config))
    allow(planners, ["s3:GetObject"], [storage.bucket.arn_for_objects("*")])
    allow(deciders, ["s3:GetObject"], [storage.config.bucket.arn_for_objects(storage.config.s3_object_key)])
    allow(planners, ["s3:ListBucket"], [storage.bucket.bucket_arn])  # without which a missing object reads as forbidden

    allow(planners, ["s3:PutObject"], [storage.bucket.arn_for_objects("*")])
    allow("consolidate", ["pricing:GetProducts"], ["*"])
    allow(
        "consolidate",
        ["ec2:DescribeSpotPriceHistory", "ec2:DescribeLaunchTemplates", "ec2:DescribeInstanceStatus"],
        ["*"],
        here,
    )
    allow("consolidate", ["ec2:DeleteLaunchTemplate"], ec2("launch-template"), owned)

    launching = ["ec2:CreateFleet", "ec2:RunInstances"]  # a fleet runs instances with its caller's rights
    creating = [*launching, "ec2:CreateLaunchTemplate"]
    allow(planners, launching, [*ec2(*_USED), *ec2("image", "snapshot", account="")])
    allow(planners, launching, ec2("launch-template"), owned)
    allow(planners, creating, ec2(*_CREATED), {"StringEquals": tagged})
    at_creation = {"ec2:CreateAction": [action.removeprefix("ec2:") for action in creating]}
    allow(planners, ["ec2:CreateTags"], ec2(*_CREATED), {"StringEquals": tagged | at_creation})
    spot_role = stack.format_arn(
        service="iam", region="", resource="role", resource_name="aws-service-role/spot.amazonaws.com/*"
    )
    allow(
        f"{planners} setup",
        ["iam:CreateServiceLinkedRole"],
        [spot_role],
        {"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}},
    )
    if node_roles:
        to_ec2 = {"StringEquals": {"iam:PassedToService": ["ec2.amazonaws.com", "ec2.amazonaws.com.cn"]}}
        allow(planners, ["iam:PassRole"], node_roles, to_ec2)

    named = (each.ebs.get("KmsKeyId", "") for own in config.classes.values() for each in own.block_devices)
    if keys := sorted({*config.cluster.deployment.ebs_keys, *(key for key in named if ":key/" in key)}):
        through_ec2 = {"StringEquals": {"kms:ViaService": f"ec2.{stack.region}.amazonaws.com"}}
        allow(planners, [f"kms:{action}" for action in _KEY_ACTIONS], keys, through_ec2)
        allow(planners, ["kms:CreateGrant"], keys, {"Bool": {"kms:GrantIsForAWSResource": "true"}})


def _parameter_arns(stack: Any, config: Config) -> list[str]:
    def arn(name: str, **fields: str) -> str:
        return str(stack.format_arn(service="ssm", resource="parameter", resource_name=name.lstrip("/"), **fields))

    named = sorted(
        {term.ssm_parameter for each in config.classes.values() for term in each.images if term.ssm_parameter}
        | set(config.cluster.deployment.live_parameters)
    )
    # A name may end in ":version" or ":label", which is no part of the ARN.
    own = [":".join(name.split(":")[:6]) if name.startswith("arn:") else arn(name.partition(":")[0]) for name in named]
    return [arn("aws/service/*", account=""), *own]
