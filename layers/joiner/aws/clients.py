"""Calls to AWS through boto3, with every botocore error translated to AwsError."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.parsers import ResponseParserError

from joiner.model.ec2.create_fleet import THROTTLING_ERRORS

Json = dict[str, Any]

_CONFIG = Config(connect_timeout=3, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})
# DynamoDB answers in milliseconds or not at all, and a spot interruption leaves no time to wait for a lost call.
_DYNAMODB_CONFIG = _CONFIG.merge(Config(connect_timeout=1, read_timeout=4))
# The elements of a DescribeInstances response that Joiner never reads.
_UNUSED_ELEMENTS = re.compile(rb"<(networkInterfaceSet|blockDeviceMapping)>.*?</\1>", re.DOTALL)
# Error codes that are worth a retry, even when they come with a 4xx status.
_TRANSIENT_CODES = (
    *THROTTLING_ERRORS,
    "ProvisionedThroughputExceededException",
    "RequestTimeout",
    "RequestExpired",
    "IdempotentCallInProgress",  # an earlier call with the same token is still running, and may yet launch instances
)


class AwsError(Exception):
    """A failed call to AWS.

    `refused` is True if the request was rejected for good. If it is False, the call may have taken effect, or may
    succeed when it is sent again.
    """

    def __init__(
        self, service: str, operation: str, code: str, message: str, refused: bool, response: Json | None = None
    ) -> None:
        super().__init__(f"{operation}: {code}: {message}")
        self.service = service
        self.code = code
        self.refused = refused
        self.response = response or {}


class Aws:
    """A boto3 session and its clients. Threads may share an instance."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.region: str = session.region_name
        self._clients: dict[tuple[str, str | None], Any] = {}  # by service and region
        self._lock = threading.Lock()  # using a client is thread-safe, but creating a client is not

    def client(self, service: str, region: str | None = None) -> Any:
        """Returns the service's boto3 client, which is created on first use. `region` defaults to the session's."""
        with self._lock:
            if (service, region) not in self._clients:
                config = _DYNAMODB_CONFIG if service == "dynamodb" else _CONFIG
                client = self.session.client(service, region_name=region, config=config)
                self._clients[service, region] = client
                client.meta.events.register("before-parse.ec2.DescribeInstances", _drop_unused_elements)
            return self._clients[service, region]

    def call(self, service: str, operation: str, /, **parameters: Any) -> Json:
        """Calls an operation by its boto3 name, and returns the response."""
        with translated_errors(service, operation):
            response: Json = getattr(self.client(service), operation)(**parameters)
            return response

    def collect(
        self, service: str, operation: str, key: str, region: str | None = None, /, **parameters: Any
    ) -> list[Any]:
        """Returns the items under `key` from all pages of an operation. Raises rather than return a partial list."""
        with translated_errors(service, operation):
            pages = self.client(service, region).get_paginator(operation).paginate(**parameters)
            return [item for page in pages for item in page.get(key, ())]


def _drop_unused_elements(response_dict: Json, **_: object) -> None:
    """Cuts network interfaces and block devices out of a DescribeInstances response, before botocore parses the XML.

    With the VPC CNI's many addresses, these elements would take nine tenths of the parsing time.
    """
    response_dict["body"] = _UNUSED_ELEMENTS.sub(b"", response_dict["body"])


@contextlib.contextmanager
def translated_errors(service: str, operation: str) -> Iterator[None]:
    """Re-raises botocore's errors as AwsError."""
    try:
        yield
    except ClientError as error:
        details = error.response.get("Error", {})
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = details.get("Code", str(status))
        refused = status < 500 and code not in _TRANSIENT_CODES
        raise AwsError(service, operation, code, details.get("Message", ""), refused, error.response) from error
    except ParamValidationError as error:
        # botocore's message is left out, because it can quote user data.
        raise AwsError(
            service, operation, "InvalidParameters", "botocore refused to send the request", refused=True
        ) from error
    except (BotoCoreError, ResponseParserError) as error:  # a proxy's error page causes a ResponseParserError
        raise AwsError(service, operation, type(error).__name__, str(error), refused=False) from error
