"""Exceptions to cdk-nag's AWS Solutions rules. They travel with the construct, into an app that runs those rules."""

from collections.abc import Iterable
from typing import Any

from aws_cdk import Acknowledgment, Stack, Validations


def waive(construct: Any, rule: str, reason: str) -> None:
    Validations.of(construct).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule}", reason=reason))


def waive_wildcards(construct: Any, resources: Iterable[str], reason: str) -> None:
    """cdk-nag wants each resource named, as it prints it."""
    for resource in {_printed(Stack.of(construct).resolve(each)) for each in resources}:
        if "*" in resource:
            waive(construct, f"IAM5[Resource::{resource}]", reason)


def _printed(value: Any) -> str:
    match value:
        case {"Ref": name}:
            return f"<{name}>"
        case {"Fn::GetAtt": parts}:
            return f"<{'.'.join(parts)}>"
        case {"Fn::Join": [glue, parts]}:
            return str(glue).join(map(_printed, parts))
    return str(value)
