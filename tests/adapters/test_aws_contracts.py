"""Answers that AWS can give and the sandbox does not."""

import boto3
import pytest
from botocore.awsrequest import AWSResponse
from botocore.stub import Stubber
from moto.core.botocore_stubber import MockRawResponse

from joiner.aws import bus, fleet, prices
from joiner.aws.clients import Aws, AwsError
from joiner.model.ec2.create_fleet import LaunchedInstance, Override
from joiner.model.records.node_claims import ObservedMemory
from joiner.state.table import Table
from joiner_sandbox.clock import SandboxClock

OVERRIDES = [
    Override("template", name, f"us-east-1{zone}", f"subnet-{zone}", "ami-1")
    for name in ("m5.large", "c5.large")
    for zone in "ab"
]
REQUEST = fleet.build_request("token", OVERRIDES, "spot", 3, {}, "")


@pytest.fixture(scope="module")
def aws():
    return Aws(boto3.Session())


def test_partial_success_is_returned_as_data(aws):
    response = {
        "Instances": [
            {
                "InstanceIds": ["i-1", "i-2"],
                "InstanceType": "c5.large",
                "LaunchTemplateAndOverrides": {"Overrides": {"SubnetId": "subnet-b"}},
            }
        ],
        "Errors": [
            {
                "ErrorCode": "InsufficientInstanceCapacity",
                "LaunchTemplateAndOverrides": {
                    "Overrides": {"InstanceType": "m5.large", "AvailabilityZone": "us-east-1a"}
                },
            }
        ],
    }
    with Stubber(aws.client("ec2")) as stub:
        stub.add_response("create_fleet", response, REQUEST)
        answer = fleet.send(aws, REQUEST)

    assert answer.instances == (LaunchedInstance("i-1", OVERRIDES[3]), LaunchedInstance("i-2", OVERRIDES[3]))
    assert answer.errors[0].overrides == (OVERRIDES[0],)


@pytest.mark.parametrize(
    ("code", "status"), [("RequestLimitExceeded", 503), ("RequestLimitExceeded", 400), ("InternalError", 500)]
)
def test_throttling_and_server_errors_are_no_answer(aws, code, status):
    with Stubber(aws.client("ec2")) as stub:
        stub.add_client_error("create_fleet", code, http_status_code=status)
        with pytest.raises(AwsError, match=code):
            fleet.send(aws, REQUEST)


def test_only_the_entries_that_failed_are_published_again(aws):
    second = {"EventBusName": "bus", "Source": "joiner", "DetailType": "B", "Detail": "{}"}
    with Stubber(aws.client("events")) as stub:
        stub.add_response("put_events", {"Entries": [{"EventId": "1"}, {"ErrorCode": "InternalFailure"}]})
        stub.add_response("put_events", {"Entries": [{"EventId": "2"}]}, {"Entries": [second]})
        bus.publish(aws, "bus", {"A": {}, "B": {}})
        stub.assert_no_pending_responses()


def test_a_transaction_cancelled_by_an_overlapping_write_is_tried_again(aws):
    reasons = {"CancellationReasons": [{"Code": "TransactionConflict"}]}
    with Stubber(aws.client("dynamodb")) as stub:
        stub.add_client_error("transact_write_items", "TransactionCanceledException", modeled_fields=reasons)
        stub.add_response("transact_write_items", {})

        assert Table(aws, "table", SandboxClock(skips_sleep=True)).save(ObservedMemory(id="x", capacity=1)).revision
        stub.assert_no_pending_responses()


def test_an_instance_keeps_its_own_fields_when_its_interfaces_are_dropped_unparsed():
    interface = "<item><groupSet><item><groupId>sg-other</groupId></item></groupSet></item>"
    one = f"""<item><instancesSet><item><instanceId>i-NUMBER</instanceId>
        <networkInterfaceSet>{interface}</networkInterfaceSet><subnetId>subnet-NUMBER</subnetId>
        <blockDeviceMapping><item/></blockDeviceMapping></item></instancesSet></item>"""
    items = one.replace("NUMBER", "1") + one.replace("NUMBER", "2")
    body = f"<R><reservationSet>{items}</reservationSet></R>"
    aws = Aws(boto3.Session())
    answer = AWSResponse("", 200, {}, MockRawResponse(body.encode()))
    aws.client("ec2").meta.events.register("before-send", lambda **_: answer)

    found = [each["Instances"] for each in aws.call("ec2", "describe_instances")["Reservations"]]

    assert found == [[{"InstanceId": f"i-{number}", "SubnetId": f"subnet-{number}"}] for number in (1, 2)]


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        ("sa-east-1", "us-east-1"),
        ("eu-west-1", "eu-central-1"),
        ("zz-new-1", "us-east-1"),
        ("cn-north-1", "cn-northwest-1"),
        ("eusc-de-east-1", "eusc-de-east-1"),
        ("us-gov-west-1", None),
    ],
)
def test_prices_come_from_the_regions_own_partition(region, expected):
    assert prices.pricing_region(Aws(boto3.Session(region_name=region))) == expected
