"""CloudFormation replaces a resource whose logical id changes, and these hold data or are relied on by what runs.

A logical id comes from the ids of the constructs above it. Add to this list; never change an entry.
"""

import json

import pytest

# By stack of tests/stacks.py. The later ones list only what the first lacks.
DEPLOYED = {
    "example": {
        "JoinerStorageTable513B9EE1": "DynamoDB::Table",
        "JoinerStorageHistoryBFC07A6C": "DynamoDB::Table",
        "JoinerStorageBucket31B488E8": "S3::Bucket",
        "JoinerBus43A7B5E6": "Events::EventBus",
        "JoinerBusArchive2DF73214": "Events::Archive",
        "JoinerNodesLinuxRoleF52993F4": "IAM::Role",
        "JoinerNodesLinuxAccessC7FEFBD5": "EKS::AccessEntry",
        "JoinerNodesProfilec919e5aa016eae7c4CEBC405": "IAM::InstanceProfile",
        "JoinerFunctionsDeadLettersCB58EBEC": "SQS::Queue",
        "JoinerFunctionsProvisionLogsBC0E05E7": "Logs::LogGroup",
        "JoinerFunctionsProvisionRoleCAB9B75B": "IAM::Role",
        "JoinerFunctionsInterruptLogs68356AFB": "Logs::LogGroup",
        "JoinerFunctionsInterruptRoleA9B91591": "IAM::Role",
        "JoinerFunctionsConsolidateLogs640265A2": "Logs::LogGroup",
        "JoinerFunctionsConsolidateRoleE18CE20E": "IAM::Role",
        "JoinerFunctionsWatchLogs84A052F9": "Logs::LogGroup",
        "JoinerFunctionsWatchRole98C9704F": "IAM::Role",
        "JoinerFunctionsAuditLogs1D12D8B0": "Logs::LogGroup",
        "JoinerFunctionsAuditRole90852B65": "IAM::Role",
        "JoinerFunctionsSetupLogsAC8D1448": "Logs::LogGroup",
        "JoinerFunctionsSetupRole2AF2F05B": "IAM::Role",
        "JoinerFunctionsProvisionAccessA20AD47F": "EKS::AccessEntry",
        "JoinerFunctionsInterruptAccess00E85EA7": "EKS::AccessEntry",
        "JoinerFunctionsConsolidateAccessC315AC75": "EKS::AccessEntry",
        "JoinerFunctionsWatchAccess46273C60": "EKS::AccessEntry",
        "JoinerFunctionsSetupAccessDFB45A12": "EKS::AccessEntry",
        "JoinerFunctionsSettings8E0A929D": "SSM::Parameter",
        "JoinerSetup7C05B4B2": "CloudFormation::CustomResource",
    },
    "other": {
        "JoinerNodesProfile7d580ec1da0fa79340514E9B": "IAM::InstanceProfile",
        "JoinerRoutingAuditE7060849": "Logs::SubscriptionFilter",
    },
    "private": {
        "JoinerNetworkFunctions6BC4E5E2": "EC2::SecurityGroup",
        "JoinerNetworkToApiServer8478072E": "EC2::SecurityGroupIngress",
        "JoinerNetworkEndpoints832E183D": "EC2::SecurityGroup",
        "JoinerNetworkEc220F07B4A": "EC2::VPCEndpoint",
        "JoinerNetworkDynamodb72819613": "EC2::VPCEndpoint",
    },
}


@pytest.mark.parametrize("stack", DEPLOYED)
def test_stateful_resources_keep_their_logical_ids(assembly, stack):
    resources = json.loads((assembly / f"joiner-{stack}.template.json").read_text())["Resources"]

    found = {name: each["Type"].removeprefix("AWS::") for name, each in resources.items() if name in DEPLOYED[stack]}

    assert found == DEPLOYED[stack]
