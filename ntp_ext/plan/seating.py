"""`choose_placement` under the names that it was released with."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ntp_ext.plan import placement
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.place import Place, Slot
from ntp_ext.plan.placement import Policy


class Candidate(NamedTuple):
    worker: int
    host: str
    home: int | None
    seat: tuple[int, int] | None
    room: int | None
    gpu: str | None = None
    domain: str | None = None


class Seating(NamedTuple):
    replicas: dict[int, list[int]]
    dropped: dict[int, str]

    @property
    def layout(self) -> Layout:
        return Layout(tuple(map(len, self.replicas.values())))

    @property
    def workers(self) -> list[int]:
        return [worker for workers in self.replicas.values() for worker in workers]

    @property
    def seats(self) -> dict[int, tuple[int, tuple[int, int]]]:
        return {
            worker: (home, (len(workers), shard))
            for home, workers in self.replicas.items()
            for shard, worker in enumerate(workers)
        }


def choose_seating(
    candidates: Sequence[Candidate], launched: Layout, policy: Policy, need: Callable[[int], int]
) -> Seating:
    """Call `choose_placement` on candidates in their released form."""
    renamed = [
        placement.Candidate(
            worker, host, Place(home, Slot(*seat) if seat else None), room, gpu, domain
        )
        for worker, host, home, seat, room, gpu, domain in candidates
    ]
    chosen = placement.choose_placement(renamed, launched, policy, need)
    return Seating(chosen.groups, chosen.dropped)
