"""One sum on the actors: hand out blocks, notice losses, and count each block exactly once.

An actor keeps a running total of the blocks that it was given. If it is lost, its total is never
read, and all those blocks go back in the queue to be rebuilt from their seeds.
"""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from distampi.errors import ClusterError
from distampi.runtime.clusters import Ray
from distampi.runtime.pool import Order
from distampi.runtime.ray.crew import Crew, Member, outcome

#: The seconds that a worker may be overdue, and may take for a block while none has been timed.
OVERDUE_SECONDS, FIRST_BLOCK_SECONDS = 60.0, 600.0
#: The workers that one block may take down before the run ends.
STRIKES = 4
#: A call is kept this short, so that deadlines stay tight and newcomers find work.
_CALL_SECONDS = 2.0


def take(queue: list[range], count: int) -> list[range]:
    """Remove up to `count` blocks from the front of a queue."""
    taken: list[range] = []
    while queue and count > 0:
        first = queue.pop(0)
        taken.append(first[:count])
        if len(first) > count:
            queue.insert(0, first[count:])
        count -= len(first)
    return taken


def _length(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


@dataclass
class Record:
    """What the pool has learnt about one order."""

    order: Order
    reference: Any
    #: The seconds per block, by member, function, and whether the block had to be made.
    pace: dict[tuple[Member, Any, bool], float] = field(default_factory=dict)
    strikes: Counter[int] = field(default_factory=Counter)


class _Call(NamedTuple):
    member: Member
    blocks: list[range]
    making: bool
    deadline: float
    total: Any


class Schedule:
    def __init__(
        self, crew: Crew, settings: Ray, record: Record, request: Any, function: Any, blocks: range
    ) -> None:
        self._crew, self._settings, self._record = crew, settings, record
        self._request, self._function = request, function
        self._own: dict[Member, list[range]] = {}
        if record.order.key:
            for member in crew.members:
                clipped = (range(r.start, min(r.stop, blocks.stop)) for r in member.holds)
                self._own[member] = [part for part in clipped if part]
        held = sorted((part for own in self._own.values() for part in own), key=lambda r: r.start)
        edges = zip(
            [0, *(r.stop for r in held)], [*(r.start for r in held), blocks.stop], strict=True
        )
        self._open = [range(start, stop) for start, stop in edges if start < stop]
        #: Blocks that were in hand when a worker was lost. They go out one by one.
        self._suspects: list[range] = []
        self._counted: dict[Member, list[range]] = {}
        self._totals: dict[Member, Any] = {}
        self._calls: dict[Any, _Call] = {}

    def totals(self) -> dict[Member, Any]:
        """Work until every block is in some member's total, and return references to those."""
        while True:
            self._crew.tend(0.0 if self._crew.members else 0.2)
            busy = {call.member for call in self._calls.values()}
            for member in self._crew.members:
                if member not in busy:
                    self._assign(member)
            if self._calls:
                self._listen()
            elif not (self._open or self._suspects):
                return dict(self._totals)

    def forget_totals(self) -> None:
        """Have the members report their totals again."""
        self._totals.clear()

    def _assign(self, member: Member) -> None:
        cpus, members = self._settings.cpus, len(self._crew.members)
        making = not self._own.get(member)
        pace = self._record.pace.get((member, self._function, making))
        # Its pace is unknown at first, so it starts with one block for each thread.
        most = max(cpus, int(max(_CALL_SECONDS, members / 500) / pace)) if pace else cpus
        if not making:
            blocks = take(self._own[member], most)
        elif self._suspects:
            blocks = take(self._suspects, 1)
        else:  # half of a fair share of what is left, so that all finish together
            paces = self._paces(making)
            speed = min(paces) / pace if pace else 1.0
            share = int(speed * _length(self._open) / (2 * members))
            blocks = take(self._open, min(most, max(cpus, share)))
        if not blocks and (member not in self._counted or member in self._totals):
            return
        last = not (self._open or self._suspects or self._own.get(member))
        self._totals.pop(member, None)
        receipt, total = member.handle.apply.options(num_returns=2).remote(
            self._request, blocks, last
        )
        deadline = time.monotonic() + self._allowance(blocks, making)
        self._calls[receipt] = _Call(member, blocks, making, deadline, total if last else None)

    def _paces(self, making: bool) -> list[float]:
        wanted = (self._function, making)
        return [pace for key, pace in self._record.pace.items() if key[1:] == wanted]

    def _allowance(self, blocks: list[range], making: bool) -> float:
        paces = self._paces(making)
        slack = self._settings.timeout or (
            OVERDUE_SECONDS if paces or not making else FIRST_BLOCK_SECONDS
        )
        return slack + 10 * max(paces, default=0.0) * _length(blocks)

    def _listen(self) -> None:
        for receipt in ray.wait(list(self._calls), timeout=0.25)[0]:
            call, seconds = self._calls[receipt], outcome(receipt)
            if isinstance(seconds, RayError):
                self.lose(call.member, seconds)
                continue
            del self._calls[receipt]
            self._counted.setdefault(call.member, []).extend(call.blocks)
            if call.total is not None:
                self._totals[call.member] = call.total
            if call.blocks:
                key = (call.member, self._function, call.making)
                self._record.pace[key] = seconds / _length(call.blocks)
            if call.making and self._record.order.key:
                call.member.holds.extend(call.blocks)
        now = time.monotonic()
        for receipt, call in list(self._calls.items()):
            if now > call.deadline and not ray.wait([receipt], timeout=0)[0]:
                self.lose(call.member, "it stopped answering")

    def lose(self, member: Member, reason: object) -> None:
        """Put all of a member's blocks back in the queue."""
        self._crew.dismiss(member, reason)
        self._open += self._counted.pop(member, []) + self._own.pop(member, [])
        self._totals.pop(member, None)
        for receipt, call in list(self._calls.items()):
            if call.member is member:
                del self._calls[receipt]
                self._suspects += call.blocks
                if _length(call.blocks) == 1:
                    self._blame(call.blocks[0][0], reason)

    def _blame(self, block: int, reason: object) -> None:
        self._record.strikes[block] += 1
        if self._record.strikes[block] >= STRIKES:
            raise ClusterError(
                f"{STRIKES} workers in a row were lost on {self._record.order.draw.describe(block)}"
                ". The simulator may crash, hang or run out of memory there: run it with "
                "da.Local() to see why. If it is only slow, raise Ray(timeout=...). "
                f"The last loss: {reason}"
            )
