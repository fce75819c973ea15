"""The scalar types and the object header that every schema shares.

The schemas mirror the manifests field for field. A validator raises ValueError with the message that the user sees.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, StrictStr
from pydantic.alias_generators import to_camel

from joiner.manifests.findings import quoted
from joiner.model.k8s.quantities import parse_duration, parse_thousandths

REGION = r"[a-z]{2,4}(?:-[a-z]+)+-[0-9]+"
# Kubernetes' syntax for a label's name or value, and for a DNS subdomain.
_SEGMENT = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_SEGMENT_RULE = "up to 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit"


class Schema(BaseModel):
    """The base of every schema: fields are camelCase in YAML, and an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, frozen=True)


def matching(pattern: str, description: str) -> AfterValidator:
    """Returns a validator that the whole text matches `pattern`. Its error reads "<text> is not <description>"."""
    compiled = re.compile(pattern)

    def check(value: str) -> str:
        if not compiled.fullmatch(value):
            raise ValueError(f"{quoted(value)} is not {description}")
        return value

    return AfterValidator(check)


def parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    """Returns a validator that accepts the text if `parse` raises no ValueError. The field keeps the text."""

    def check(value: str) -> str:
        parse(value)
        return value

    return AfterValidator(check)


def _number_as_text(value: object) -> object:
    """Turns a number into text, as a quantity may be written without quotes: `cpu: 2`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return str(value) if is_number else value


def seconds_or_never(text: str) -> float | None:
    """Returns a duration in seconds, or None for "Never"."""
    return None if text == "Never" else parse_duration(text)


Text = StrictStr
NonNegativeInt = Annotated[StrictInt, Field(ge=0, le=2**31 - 1)]  # an int32, as in Kubernetes
Name = Annotated[
    Text, matching(rf"(?=.{{1,63}}$){_SUBDOMAIN}", "a name: use up to 63 lower-case letters, digits, '-' and '.'")
]
LabelKey = Annotated[
    Text,
    matching(
        rf"(?=.{{1,317}}$)(?:{_SUBDOMAIN}/)?{_SEGMENT}", f"a key: use an optional domain and '/', then {_SEGMENT_RULE}"
    ),
]
LabelValue = Annotated[Text, matching(rf"(?:{_SEGMENT})?", f"a label or taint value: use {_SEGMENT_RULE}")]
Quantity = Annotated[Text, BeforeValidator(_number_as_text), parsed_by(parse_thousandths)]
Duration = Annotated[Text, parsed_by(parse_duration)]
DurationOrNever = Annotated[Text, parsed_by(seconds_or_never)]


class Metadata(Schema):
    """An object's metadata, once the fields that the API server adds have been stripped."""

    name: Name
    labels: dict[Text, Any] = {}
    annotations: dict[Text, Any] = {}


class Document(Schema):
    """The header of a top-level object."""

    api_version: Text
    kind: Text
    metadata: Metadata
