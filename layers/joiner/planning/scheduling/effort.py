"""How much packing one run of the scheduler may do. Limits and pools each multiply the number of packings."""

_MAX_REPACKED_GROUPS = 600  # summed over the packings that limits call for; a few seconds of work
_MAX_THOROUGH_POOLS = 4  # in one attempt; further pools are packed the quick way
_FREE_GROUPS = 16  # a packing of so few pod groups is quick, and is not counted


class Effort:
    """A budget for thorough packing. It counts work and not time, so equal input gives an equal plan."""

    def __init__(self) -> None:
        self._groups_left = _MAX_REPACKED_GROUPS
        self.is_spent = False

    def allows(self, packings: int, groups: int) -> bool:
        """Whether so many packings of so many pod groups are within the budget. After one no, every answer is no."""
        self.is_spent = self.is_spent or (groups > _FREE_GROUPS and packings * groups > self._groups_left)
        return not self.is_spent

    def is_quick(self, groups: int, earlier_pools: int) -> bool:
        """Whether to pack so many pod groups the quick way, when so many pools already have nodes in the attempt."""
        return groups > _FREE_GROUPS and (self.is_spent or earlier_pools >= _MAX_THOROUGH_POOLS)

    def spend(self, groups: int) -> None:
        """Counts one further packing under a limit, of so many pod groups."""
        if groups > _FREE_GROUPS:
            self._groups_left -= groups
