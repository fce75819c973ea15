"""The interface of a provisioning policy.

A policy wraps the scheduler. It asks for a plan, and if that plan breaks the policy, it asks again with a changed
scenario or adds a second plan to the first. To add a policy, write its module and list it in `provisioner.POLICIES`.
A policy that asks in a loop has to check the deadline.
"""

from collections.abc import Callable

from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline

Solve = Callable[[Scenario], Plan]  # the scheduler, wrapped in the policies that are listed after the caller
Policy = Callable[[Scenario, Solve, Deadline], Plan]
