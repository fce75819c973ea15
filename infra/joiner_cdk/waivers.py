"""Exceptions to cdk-nag's AWS Solutions rules.

The exceptions are attached to the constructs, so they also apply in a user's app that runs those rules.
"""

from collections.abc import Iterable
from typing import Any

from aws_cdk import Acknowledgment, Stack, Validations


def waive(construct: Any, rule: str, reason: str) -> None:
    """Exempts the construct from a rule, which is named without its "AwsSolutions-" prefix."""
    Validations.of(construct).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule}", reason=reason))


def waive_wildcards(construct: Any, resources: Iterable[str], reason: str) -> None:
    """Exempts each resource ARN that has a wildcard from rule IAM5. cdk-nag needs a separate waiver for each ARN."""
    for resource in {_as_nag_prints(Stack.of(construct).resolve(arn)) for arn in resources}:
        if "*" in resource:
            waive(construct, f"IAM5[Resource::{resource}]", reason)


def _as_nag_prints(value: Any) -> str:
    """Returns a CloudFormation value as cdk-nag prints it, which is how a waiver must spell the value."""
    match value:
        case {"Ref": name}:
            return f"<{name}>"
        case {"Fn::GetAtt": parts}:
            return f"<{'.'.join(parts)}>"
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_as_nag_prints, parts))
    return str(value)
