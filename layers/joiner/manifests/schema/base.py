"""The scalar types and the object header that every schema shares.

The schemas mirror the manifests field for field. A validator raises ValueError with the message that the user sees.
The docstrings of a model and of its fields are what `kubectl explain` shows, for the kinds that can be live.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    StrictInt,
    StrictStr,
    WithJsonSchema,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, core_schema

from joiner.manifests.findings import quoted
from joiner.model.k8s.quantities import DURATION_PATTERN, parse_duration, parse_thousandths

# Kubernetes' syntax for a label's name or value, and for a DNS subdomain.
_SEGMENT = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_SEGMENT_RULE = "up to 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit"


class Schema(BaseModel):
    """The base of every schema: fields are camelCase in YAML, and an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, frozen=True, use_attribute_docstrings=True)


@dataclass(frozen=True)
class Pattern:
    """An annotation that gives a text's regular expression to the CRDs' schemas. It checks nothing by itself."""

    pattern: str

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        # The API server's regular expressions have no lookahead, which the patterns use only to limit the length.
        without_lookahead = re.sub(r"\(\?=[^)]*\)", "", self.pattern)
        return handler(schema) | {"pattern": f"^(?:{without_lookahead})$"}


@dataclass(frozen=True)
class _Matching(Pattern):
    description: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, value: str) -> str:
        if not re.fullmatch(self.pattern, value):
            raise ValueError(f"{quoted(value)} is not {self.description}")
        return value


def matching(pattern: str, description: str) -> Pattern:
    """Returns a validator that the whole text matches `pattern`. Its error reads "<text> is not <description>"."""
    return _Matching(pattern, description)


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
Quantity = Annotated[Text, BeforeValidator(_number_as_text), parsed_by(parse_thousandths), WithJsonSchema({})]
Duration = Annotated[Text, parsed_by(parse_duration), Pattern(DURATION_PATTERN)]
DurationOrNever = Annotated[Text, parsed_by(seconds_or_never), Pattern(f"{DURATION_PATTERN}|Never")]


class Metadata(Schema):
    """An object's metadata, once the fields that the API server adds have been stripped."""

    name: Name
    labels: dict[Text, Any] = {}
    annotations: dict[Text, Any] = {}


class Document(Schema):
    """The header of a top-level object."""

    api_version: Text
    """The API group and version of the object."""
    kind: Text
    """The kind of the object."""
    metadata: Metadata
    """The object's name, labels and annotations."""
