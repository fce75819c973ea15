"""Faster replacements for parts of moto, which would otherwise take half of a test's time."""

import contextlib
import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any
from unittest import mock

from moto.core import responses, utils
from moto.dynamodb.models.table import Table
from moto.dynamodb.responses import DynamoResult

_method_names = cache(utils.method_names_from_class)


@contextlib.contextmanager
def taken() -> Iterator[None]:
    with (
        mock.patch.object(responses, "method_names_from_class", _method_names),
        mock.patch.object(DynamoResult, "execute_result", _items_as_json),
        mock.patch.object(Table, "__deepcopy__", _for_rollback, create=True),
    ):
        yield


class ApiResult(responses.ActionResult):  # type: ignore[misc]  # mypy does not follow moto
    """An answer that has the API's own field names, so that moto need not try a dozen spellings of each."""

    def execute_result(self, context: Any) -> Any:
        serializer = context.serializer_class(operation_model=context.operation_model)
        serializer.get_value = lambda structure, field, _: structure.get(field)
        answer = serializer.serialize(self.result)
        return answer["status_code"], answer["headers"], answer["body"]


def _items_as_json(result: Any, context: Any) -> Any:
    """Items are in their wire format already."""
    if context.operation_model.name not in ("Scan", "Query", "GetItem", "UpdateItem"):
        return responses.ActionResult.execute_result(result, context)
    body = {field: value for field, value in result.result.items() if value is not None}
    return 200, {"Content-Type": "application/x-amz-json-1.0"}, json.dumps(body)


def _for_rollback(table: Any, _: object) -> Any:
    """Each transaction copies its table. The items can be shared, as Joiner's transactions only put and delete them."""
    before = copy.copy(table)
    before.items = defaultdict(dict, {kind: dict(items) for kind, items in table.items.items()})
    return before
