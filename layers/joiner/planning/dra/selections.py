"""Selections: the devices that a DeviceClass and a request's selectors match, counted as a resource.

A request for two GPUs takes two of its selection's resource, and two of its driver's. The first keeps the pod to nodes
whose devices match. The second keeps pods with different selectors from counting on the same device.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from joiner.model.device_resources import driver_resource, selection_resource
from joiner.model.k8s.devices import Device, DeviceRequest
from joiner.model.k8s.quantities import DEVICE_USE_PREFIX, MAX_AMOUNT, WHOLE_PORT, Resources


class ClaimError(Exception):
    """A claim can get no node: an object is missing, or no known device matches. The message says which."""


class UnsupportedClaimError(ClaimError):
    """A claim has a field that Joiner does not model. The message follows "Joiner does not plan for"."""


class _Selection(NamedTuple):
    resource: str
    driver: str
    devices: frozenset[Device]


class Selections:
    """The selections that the cluster's claims make. Each is evaluated once against every known device."""

    def __init__(
        self, classes: Mapping[str, tuple[str, ...]], devices: Sequence[Device], is_expired: Callable[[], bool]
    ) -> None:
        self._classes = classes
        self._devices = devices
        self._is_expired = is_expired
        self._selections: dict[tuple[str, ...], _Selection] = {}  # by the class's name and the request's selectors
        self._counts: dict[tuple[Device, ...], Resources] = {}

    def requests_of(self, request: DeviceRequest, source: str) -> Resources:
        """Returns what the request takes of a node. `source` names its claim. Raises ClaimError."""
        key = (request.device_class, *request.selectors)
        if key not in self._selections:
            self._selections[key] = self._select(request, source)
        resource, driver, _ = self._selections[key]
        count = min(request.count or 1, MAX_AMOUNT)
        use = WHOLE_PORT if request.count is None else 1
        return {resource: count, driver_resource(driver): count, DEVICE_USE_PREFIX + driver: use}

    def count(self, devices: Iterable[Device]) -> Resources:
        """Returns the resources that a node's free devices amount to. Call it after every `requests_of`."""
        key = tuple(devices)
        if key not in self._counts:
            self._counts[key] = self._count(key)
        return self._counts[key]

    def _count(self, devices: tuple[Device, ...]) -> Resources:
        resources = {}
        matches_by_driver: dict[str, list[frozenset[int]]] = {}
        for selection in self._selections.values():
            if matches := frozenset(index for index, device in enumerate(devices) if device in selection.devices):
                resources[selection.resource] = len(matches)
                matches_by_driver.setdefault(selection.driver, []).append(matches)
        for driver, all_matches in matches_by_driver.items():
            # Where two selections overlap, their counts cannot show that they compete. So all the driver's requests
            # together get no more than those two could. That is exact if the node's devices are all alike.
            shared = [len(first | second) for first, second in combinations(all_matches, 2) if first & second]
            resources[driver_resource(driver)] = min([len(frozenset().union(*all_matches)), *shared])
        return resources

    def _select(self, request: DeviceRequest, source: str) -> _Selection:
        class_name = request.device_class
        if class_name not in self._classes:
            raise ClaimError(f"there is no DeviceClass {class_name}, which {source} names in {request.path}")
        selectors = {
            f"spec.selectors[{index}] of DeviceClass {class_name}": expression
            for index, expression in enumerate(self._classes[class_name])
        }
        selectors |= {
            f"{request.path}.selectors[{index}] of {source}": expression
            for index, expression in enumerate(request.selectors)
        }
        matching = list(self._devices)
        for place, expression in selectors.items():
            matching = self._matching(expression, place, matching)

        drivers = sorted({device.driver for device in matching})
        if len(drivers) != 1:
            raise UnsupportedClaimError(f"{request.path} of {source}: it selects devices of {len(drivers)} drivers")
        if field := next((device.unsupported for device in matching if device.unsupported), None):
            raise UnsupportedClaimError(f"devices whose ResourceSlice has {field}, which {source} selects")
        digest = hashlib.sha256(repr(tuple(selectors.values())).encode()).hexdigest()[:8]
        return _Selection(selection_resource(drivers[0], class_name, digest), drivers[0], frozenset(matching))

    def _matching(self, expression: str, place: str, devices: list[Device]) -> list[Device]:
        """Returns those of the devices that the selector matches, or raises ClaimError if there is none."""
        matching = []
        errors = []
        for device in devices:
            if self._is_expired() and (expression, device) not in _RESULTS:
                raise ClaimError(f"{place} is still to be evaluated, as this pass had too many new selectors")
            result = _evaluate(expression, device)
            if isinstance(result, _Unsupported):
                raise UnsupportedClaimError(f"{place}: {result.why}")
            if isinstance(result, str):
                errors.append(result)
            elif result:
                matching.append(device)
        if not matching:
            error = f" ({errors[0]})" if errors and len(errors) == len(devices) else ""
            raise ClaimError(f"{place} matches no device that a node has published or the catalogue predicts{error}")
        return matching


class _Unsupported(NamedTuple):
    why: str


_RESULTS: dict[tuple[str, Device], bool | str | _Unsupported] = {}  # kept between passes, as evaluating is slow
_MAX_RESULTS = 100_000


def _evaluate(expression: str, device: Device) -> bool | str | _Unsupported:
    if (expression, device) not in _RESULTS:
        from joiner.planning.dra import cel  # only a cluster that has claims pays for the import

        if len(_RESULTS) >= _MAX_RESULTS:
            _RESULTS.clear()
        try:
            _RESULTS[expression, device] = cel.evaluate(expression, device)
        except cel.UnsupportedSelectorError as error:
            _RESULTS[expression, device] = _Unsupported(str(error))
    return _RESULTS[expression, device]
