"""Dealing one want's pods out over domains, in an order that the scheduler would accept."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

Domain = tuple[str | None, ...]  # one value for each of the want's pinned keys


@dataclass
class Skew:
    """One spread over the key at `position` of each cell."""

    position: int
    counts: dict[str | None, int]  # for every domain
    max_skew: int
    has_floor: bool  # with fewer domains than minDomains, the emptiest counts as zero
    counts_itself: bool

    def excess(self) -> dict[str | None, int]:
        floor = min(self.counts.values(), default=0) * self.has_floor
        return {domain: count - floor for domain, count in self.counts.items()}


def distribute(
    pods: int,
    room: dict[Domain, int],
    paid_room: dict[Domain, int],
    skews: Sequence[Skew],
    apart: Sequence[int] = (),
    together: Sequence[int] = (),
) -> list[Domain]:
    """A cell for as many pods as can have one. `room` is in order of preference; `paid_room` is on existing nodes.

    No two pods share a value at the positions `apart`, and all share the first pod's at the positions `together`.
    """
    dealt: list[Domain] = []
    room, paid = {cell: space for cell, space in room.items() if space}, Counter(paid_room)
    seen: dict[object, int] = {}
    while len(dealt) < pods:
        excesses = [skew.excess() for skew in skews]
        # Once the skews repeat, so do the choices since, and a large want costs no more than a small one.
        state = (len(room), len(+paid), *(tuple(each.values()) for each in excesses))
        if state in seen:
            cycle = dealt[seen[state] :]
            uses = Counter(cycle)
            repeats = min((paid[cell] if paid[cell] > 0 else room[cell]) // count for cell, count in uses.items())
            batch = cycle * min(
                repeats, *(room[cell] // count for cell, count in uses.items()), (pods - len(dealt)) // len(cycle)
            )
            seen = {}
        else:
            seen[state], batch = len(dealt), []
        if not batch:
            heights = {cell: [each[cell[s.position]] for s, each in zip(skews, excesses, strict=True)] for cell in room}
            allowed = [
                cell
                for cell in room
                if all(h + s.counts_itself <= s.max_skew for h, s in zip(heights[cell], skews, strict=True))
            ]
            if not allowed:
                break
            batch = [min(allowed, key=lambda cell: (paid[cell] <= 0, sum(heights[cell])))]
        dealt += batch
        for cell, count in Counter(batch).items():
            room[cell] -= count
            paid[cell] -= count
            for skew in skews:
                skew.counts[cell[skew.position]] += count * skew.counts_itself
        last = batch[-1]
        room = {
            cell: space
            for cell, space in room.items()
            if space
            and all(cell[at] is None or cell[at] != last[at] for at in apart)
            and all(cell[at] == last[at] for at in together)
        }
    return dealt
