"""Calls to AWS, with botocore's errors turned into one of Joiner's."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.parsers import ResponseParserError

from joiner.model.ec2.create_fleet import THROTTLED

Json = dict[str, Any]

_CONFIG = Config(connect_timeout=3, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})
# The table answers in milliseconds or not at all, and a spot warning cannot wait for long to find out which.
_TABLE_CONFIG = _CONFIG.merge(Config(connect_timeout=1, read_timeout=4))
_UNREAD_PARTS = re.compile(rb"<(networkInterfaceSet|blockDeviceMapping)>.*?</\1>", re.DOTALL)
_NOT_FINAL = (*THROTTLED, "ProvisionedThroughputExceededException", "RequestTimeout", "RequestExpired")


class AwsError(Exception):
    """`refused` says that AWS gave a final no. Otherwise the call may have taken effect, or may yet succeed."""

    def __init__(
        self, service: str, operation: str, code: str, message: str, refused: bool, response: Json | None = None
    ) -> None:
        super().__init__(f"{operation}: {code}: {message}")
        self.service, self.code, self.refused, self.response = service, code, refused, response or {}


class Aws:
    def __init__(self, session: Any) -> None:
        self.session = session
        self.region: str = session.region_name
        self._clients: dict[tuple[str, str | None], Any] = {}
        self._lock = threading.Lock()  # clients are thread-safe, but making one is not

    def client(self, service: str, region: str | None = None) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                config = _TABLE_CONFIG if service == "dynamodb" else _CONFIG
                client = self._clients[service, region] = self.session.client(
                    service, region_name=region, config=config
                )
                client.meta.events.register("before-parse.ec2.DescribeInstances", _drop_unread_parts)
            return self._clients[service, region]

    def call(self, service: str, operation: str, /, **parameters: Any) -> Json:
        with translated_errors(service, operation):
            response: Json = getattr(self.client(service), operation)(**parameters)
            return response

    def collect(
        self, service: str, operation: str, key: str, region: str | None = None, /, **parameters: Any
    ) -> list[Any]:
        """The items under `key` on every page, or an error: never part of them."""
        with translated_errors(service, operation):
            pages = self.client(service, region).get_paginator(operation).paginate(**parameters)
            return [item for page in pages for item in page.get(key, ())]


def _drop_unread_parts(response_dict: Json, **_: object) -> None:
    """With the VPC CNI's addresses, they are nine tenths of what botocore would spend its time on."""
    response_dict["body"] = _UNREAD_PARTS.sub(b"", response_dict["body"])


@contextlib.contextmanager
def translated_errors(service: str, operation: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        details, status = error.response.get("Error", {}), error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = details.get("Code", str(status))
        refused = status < 500 and code not in _NOT_FINAL
        raise AwsError(service, operation, code, details.get("Message", ""), refused, error.response) from error
    except ParamValidationError as error:
        # Its text can quote user data.
        raise AwsError(
            service, operation, "InvalidParameters", "botocore refused to send the request", refused=True
        ) from error
    except (BotoCoreError, ResponseParserError) as error:  # the second, as for a proxy's error page
        raise AwsError(service, operation, type(error).__name__, str(error), refused=False) from error
