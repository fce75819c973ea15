"""Evaluating a CEL device selector as kube-scheduler does, under a cost limit.

cel-python parses and evaluates. This module adds Kubernetes' `device` variable, its functions and the limit.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import celpy
import lark
import re2
from celpy import adapter, celparser, celtypes, evaluation

from joiner.model.k8s.devices import IDENTITY_ATTRIBUTES, Device
from joiner.model.k8s.quantities import saturated_thousandths

# In nodes of the syntax tree, and elements of the values that they read. A comparison of two attributes costs about
# 100. The API server allows far more than an interpreter in Python could run within a pass.
COST_LIMIT = 5000
_CHARACTERS_PER_UNIT = 10
_MAX_MESSAGE_LENGTH = 120
_MACROS = {"has", "all", "exists", "exists_one", "map", "filter", "bind"}
_SEMVER = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")


class UnsupportedSelectorError(Exception):
    """Joiner cannot evaluate a selector, whatever the device. The message says why."""


@dataclass(frozen=True, order=True)
class _Quantity:
    thousandths: int


@dataclass(frozen=True, order=True)
class _Semver:
    major: int
    minor: int
    patch: int
    is_release: bool
    prerelease: tuple[tuple[bool, int, str], ...]  # numbers sort before words


def _quantity(text: str) -> _Quantity:
    return _Quantity(saturated_thousandths(text[:]))  # a slice is a plain str, which a message can quote


def _semver(text: str) -> _Semver:
    match = _SEMVER.fullmatch(text)
    if not match:
        raise ValueError(f"{text} is not a semantic version")
    parts = match[4].split(".") if match[4] else []
    prerelease = tuple((False, int(part), "") if part.isdigit() else (True, 0, part) for part in parts)
    return _Semver(int(match[1]), int(match[2]), int(match[3]), not parts, prerelease)


def _matches(text: str, pattern: str) -> celtypes.BoolType:
    """CEL's matches(). It replaces cel-python's, which writes RE2's errors to standard error."""
    options = re2.Options()
    options.log_errors = False
    try:
        return celtypes.BoolType(re2.search(pattern, text, options) is not None)
    except re2.error:
        raise ValueError(f"{pattern} is not a regular expression") from None


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": _quantity,
    "semver": _semver,
    "compareTo": lambda left, right: celtypes.IntType((left > right) - (left < right)),
    "isGreaterThan": lambda left, right: celtypes.BoolType(left > right),
    "isLessThan": lambda left, right: celtypes.BoolType(left < right),
    "asInteger": lambda quantity: celtypes.IntType(quantity.thousandths // 1000),
    "asApproximateFloat": lambda quantity: celtypes.DoubleType(quantity.thousandths / 1000),
    "major": lambda version: celtypes.IntType(version.major),
    "minor": lambda version: celtypes.IntType(version.minor),
    "patch": lambda version: celtypes.IntType(version.patch),
    "matches": _matches,
    "lowerAscii": lambda text: celtypes.StringType(text.lower()),
    "upperAscii": lambda text: celtypes.StringType(text.upper()),
    "trim": lambda text: celtypes.StringType(text.strip()),
}


class _Domains(celtypes.MapType):
    """A device's attributes or capacities by domain. A domain that the device lacks reads as an empty map."""

    def __missing__(self, _: object) -> celtypes.MapType:
        return celtypes.MapType()


class _Budget:
    """What is left of the cost limit in one evaluation."""

    def __init__(self) -> None:
        self._left = COST_LIMIT

    def spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise UnsupportedSelectorError("it exceeds Joiner's cost limit")

    def spend_on(self, value: object) -> None:
        """Pays for every element of a value, since a list can hold another many times over."""
        self.spend(1 + len(value) // _CHARACTERS_PER_UNIT if isinstance(value, str | bytes) else 1)
        if isinstance(value, list | dict) and not isinstance(value, _Domains):
            for element in value.values() if isinstance(value, dict) else value:
                self.spend_on(element)


class _Evaluator(evaluation.Evaluator):
    """cel-python's interpreter, with a budget and with the macro cel.bind."""

    def __init__(self, ast: lark.Tree[Any], activation: evaluation.Activation, budget: _Budget) -> None:
        super().__init__(ast, activation)
        self._budget = budget

    def sub_evaluator(self, ast: lark.Tree[Any]) -> "_Evaluator":
        return _Evaluator(ast, self.activation, self._budget)

    def visit_children(self, tree: lark.Tree[Any]) -> list[Any]:
        self._budget.spend(1)
        return super().visit_children(tree)

    def ident_value(self, name: str, root_scope: bool = False) -> Any:
        value = super().ident_value(name, root_scope)
        self._budget.spend_on(value)
        return value

    def member_dot_arg(self, tree: lark.Tree[Any]) -> Any:
        _, method, *arguments = tree.children
        if method != "bind":
            return super().member_dot_arg(tree)
        variable, value, body = arguments[0].children
        (name,) = next(variable.find_data("ident")).children
        return self.sub_evaluator(body).evaluate({str(name): self.visit(value)})


def evaluate(expression: str, device: Device) -> bool | str:
    """Returns whether the selector matches the device, or else the error, as when it reads a missing attribute.

    Raises UnsupportedSelectorError.
    """
    activation = evaluation.Activation(functions=_FUNCTIONS)
    try:
        result = _Evaluator(_compiled(expression), activation, _Budget()).evaluate({"device": _variable(device)})
    except evaluation.CELEvalError as error:
        message, *cause = error.args
        is_from_function = cause[:1] == [ValueError]  # whose own message, as for a misspelt quantity, says more
        return str(cause[1][0] if is_from_function and cause[1] else message)[:_MAX_MESSAGE_LENGTH]
    except UnsupportedSelectorError:
        raise
    except Exception as error:  # any tenant can write a selector, and the library does not check its types first
        raise UnsupportedSelectorError(f"evaluating it fails with {type(error).__name__}") from None
    return bool(result) if isinstance(result, celtypes.BoolType) else "it does not give true or false"


@cache  # building the parser takes a while
def _environment() -> celpy.Environment:
    return celpy.Environment()


@lru_cache(maxsize=256)
def _compiled(expression: str) -> lark.Tree[Any]:
    try:
        tree: lark.Tree[Any] = _environment().compile(expression)
    except celparser.CELParseError as error:
        raise UnsupportedSelectorError(f"Joiner cannot parse it at line {error.line}, column {error.column}") from None
    for node in tree.iter_subtrees():
        tokens = [child.strip("'\"") for child in node.children if isinstance(child, lark.Token)]
        if identity := IDENTITY_ATTRIBUTES.intersection(tokens):
            raise UnsupportedSelectorError(f"it reads {min(identity)}, which names a single device")
        is_call = node.data in ("member_dot_arg", "ident_arg")
        if is_call and tokens[0] not in {*_MACROS, *_FUNCTIONS, *evaluation.base_functions}:
            raise UnsupportedSelectorError(f"it calls {tokens[0][:_MAX_MESSAGE_LENGTH]}()")
    return tree


def _variable(device: Device) -> celtypes.MapType:
    """Returns the value of `device`."""
    attributes = {name: adapter.json_to_cel(value) for name, value in device.attributes}
    fields = {
        "driver": celtypes.StringType(device.driver),
        "attributes": _by_domain(attributes | {name: _semver(text) for name, text in device.versions}),
        "capacity": _by_domain({name: _quantity(text) for name, text in device.capacity}),
        "allowMultipleAllocations": celtypes.BoolType(False),
    }
    return celtypes.MapType({celtypes.StringType(name): value for name, value in fields.items()})


def _by_domain(values: dict[str, Any]) -> _Domains:
    domains: dict[Any, Any] = {}
    for qualified_name, value in values.items():
        domain, _, name = qualified_name.partition("/")
        domains.setdefault(celtypes.StringType(domain), celtypes.MapType())[celtypes.StringType(name)] = value
    return _Domains(domains)
