"""One sum on the actors: hand out blocks, notice losses, and count each block exactly once.

An actor keeps a running total of the blocks that it was given. If it is lost, its total is never
read, and all those blocks go back in the queue to be rebuilt from their seeds. So do a
straggler's, once the others have waited for it as long as they need to do its share.
"""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from distampi.core.errors import ClusterError
from distampi.runtime.clusters import Ray
from distampi.runtime.pool import Order
from distampi.runtime.ray.workers import Member, Workers, finished, outcome

#: The seconds that a worker may be overdue, and may take for a block while none has been timed.
OVERDUE_SECONDS, FIRST_BLOCK_SECONDS = 60.0, 600.0
#: The workers that one block may take down before the run ends.
RETRIES = 4
#: A call is kept this short, so that deadlines stay tight and newcomers find work.
_CALL_SECONDS = 2.0
#: The part of its share that a worker of known pace gets in its first call. Calls cost time.
_AT_ONCE = 0.95
#: The seconds that any call may be late by before its worker counts as a straggler.
LATE_SECONDS = 3.0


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
    #: Each member's seconds per block, by function and by whether the block had to be made.
    paces: dict[tuple[Any, bool], dict[Member, float]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    #: The paces of the order before, if its blocks were alike. They size calls, but not deadlines.
    hints: dict[tuple[Any, bool], dict[Member, float]] = field(default_factory=dict)
    #: The workers that were lost in a row with only this block in hand.
    retries: Counter[int] = field(default_factory=Counter)


class _Call(NamedTuple):
    member: Member
    blocks: list[range]
    making: bool
    sent: float
    losses: int
    total: Any


class Schedule:
    def __init__(
        self,
        workers: Workers,
        settings: Ray,
        record: Record,
        request: Any,
        function: Any,
        blocks: range,
    ) -> None:
        self._workers, self._settings, self._record = workers, settings, record
        self._request = request
        self._paces = {making: record.paces[function, making] for making in (False, True)}
        self._hints = {making: record.hints.get((function, making), {}) for making in (False, True)}
        self._own: dict[Member, list[range]] = {}
        if record.order.key:
            for member in workers.members:
                clipped = (range(r.start, min(r.stop, blocks.stop)) for r in member.holds)
                self._own[member] = [part for part in clipped if part]
        held = sorted((part for own in self._own.values() for part in own), key=lambda r: r.start)
        edges = zip(
            [0, *(r.stop for r in held)], [*(r.start for r in held), blocks.stop], strict=True
        )
        self._open = [range(start, stop) for start, stop in edges if start < stop]
        self._at_first = _length(self._open)
        #: Blocks that were being made when a worker was lost. They go out one by one.
        self._suspects: list[range] = []
        self._counted: dict[Member, list[range]] = {}
        #: Seconds and blocks so far. A single short call would give a noisy pace.
        self._timed: dict[tuple[Member, bool], tuple[float, int]] = {}
        self._totals: dict[Member, Any] = {}
        self._calls: dict[Any, _Call] = {}
        #: The blocks that stragglers were at. Those that are late again are slow themselves.
        self._late: list[range] = []

    def totals(self) -> dict[Member, Any]:
        """Work until every block is in some member's total, and return references to those."""
        while True:
            self._workers.tend(0.0 if self._workers.members else 0.2)
            busy = {call.member for call in self._calls.values()}
            for member in self._workers.members:
                if member not in busy:
                    self._assign(member)
            if self._calls:
                self._listen()
            elif not (self._open or self._suspects):
                return dict(self._totals)

    def forget_totals(self) -> None:
        """Have the members report their totals again."""
        self._totals.clear()

    def _portion(self, member: Member, making: bool) -> int:
        """How many blocks to give it in one call."""
        cpus, members, paces = member.info.cpus, len(self._workers.members), self._paces[making]
        hints = self._hints[making]
        if not (pace := paces.get(member) or hints.get(member)):
            return cpus  # one for each core, to learn its pace
        # The head answers some 500 calls a second, so many workers get longer ones.
        count = max(_CALL_SECONDS, members / 100) / pace
        if making and member not in paces:  # most of the share that it earned last time
            speeds = sum(1 / hints.get(other, pace) for other in self._workers.members)
            count = min(count, _AT_ONCE * self._at_first / pace / speeds)
        elif making:  # half of a fair share of what is left, so that all finish together
            count = min(count, min(paces.values()) / pace * _length(self._open) / (2 * members))
        return max(cpus, int(count) // cpus * cpus if making else int(count))

    def _assign(self, member: Member) -> None:
        making, blocks = not self._own.get(member), []
        if not making:
            blocks = take(self._own[member], self._portion(member, making))
        elif self._suspects:
            # An empty call comes first. Otherwise the idle actors of a dead node would each be
            # handed the same block in turn, and it would take the blame for them all.
            if member.vouched == self._workers.losses:
                blocks = take(self._suspects, 1)
        elif self._open:
            blocks = take(self._open, self._portion(member, making))
        elif member not in self._counted or member in self._totals:
            return
        # It reports its total if the others may well take all that is left.
        few = _length(self._open) < sum(each.info.cpus for each in self._workers.members)
        last = few and not (self._suspects or self._own.get(member))
        self._totals.pop(member, None)
        apply = member.handle.apply.options(num_returns=2)
        receipt, total = apply.remote(self._request, blocks, member not in self._counted, last)
        self._calls[receipt] = _Call(
            member, blocks, making, time.monotonic(), self._workers.losses, total if last else None
        )

    def _listen(self) -> None:
        for receipt in finished(list(self._calls), 0.25):
            seconds = outcome(receipt)
            if isinstance(seconds, RayError):
                self.lose(self._calls[receipt].member, seconds)
            else:
                self._count(self._calls.pop(receipt), seconds)
        now = time.monotonic()
        slowest = {making: max(of.values(), default=0.0) for making, of in self._paces.items()}
        for receipt, call in list(self._calls.items()):
            untimed = call.making and call.blocks and not slowest[True]
            slack = self._settings.timeout or (FIRST_BLOCK_SECONDS if untimed else OVERDUE_SECONDS)
            deadline = call.sent + slack + 10 * slowest[call.making] * _length(call.blocks)
            if now > deadline and not ray.wait([receipt], timeout=0)[0]:
                self.lose(call.member, "it stopped answering")
            elif self._straggles(call, now - call.sent) and not ray.wait([receipt], timeout=0)[0]:
                del self._calls[receipt]
                self._workers.bench(call.member, receipt, deadline)
                self._late += call.blocks
                self._reopen(call.member, call.blocks)

    def _straggles(self, call: _Call, seconds: float) -> bool:
        """Whether the members that have finished could have done all of its share by now."""
        if seconds < LATE_SECONDS or self._open or self._suspects:
            return False
        idle, member = len(self._workers.members) - len(self._calls), call.member
        making = [
            pace for (_, made), of in self._record.paces.items() if made for pace in of.values()
        ]
        again = any(a.start < b.stop and b.start < a.stop for a in call.blocks for b in self._late)
        if again or not (idle and making):
            return False
        pace = statistics.median(making)
        share = _length(self._counted.get(member, []) + self._own.get(member, []) + call.blocks)
        expected = statistics.median(self._paces[call.making].values() or [pace])
        return seconds > LATE_SECONDS + 2 * expected * _length(call.blocks) + pace * share / idle

    def _reopen(self, member: Member, blocks: list[range]) -> None:
        self._open += self._counted.pop(member, []) + self._own.pop(member, []) + blocks
        self._totals.pop(member, None)

    def _count(self, call: _Call, seconds: float) -> None:
        member = call.member
        member.vouched = call.losses
        if call.total is not None:
            self._totals[member] = call.total
        if not call.blocks:
            return
        self._counted.setdefault(member, []).extend(call.blocks)
        spent, done = self._timed.get((member, call.making), (0.0, 0))
        spent, done = spent + seconds, done + _length(call.blocks)
        self._timed[member, call.making] = spent, done
        self._paces[call.making][member] = spent / done
        self._record.retries.pop(call.blocks[0][0], None)
        if call.making and self._record.order.key:
            member.holds.extend(call.blocks)

    def lose(self, member: Member, reason: object) -> None:
        """Put all of a member's blocks back in the queue."""
        self._workers.dismiss(member, reason)
        self._reopen(member, [])
        for receipt, call in list(self._calls.items()):
            if call.member is member:
                del self._calls[receipt]
                (self._suspects if call.making else self._open).extend(call.blocks)
                if _length(call.blocks) == 1:
                    self._blame(call.blocks[0][0], reason)

    def _blame(self, block: int, reason: object) -> None:
        self._record.retries[block] += 1
        if self._record.retries[block] >= RETRIES:
            raise ClusterError(
                f"{RETRIES} workers in a row were lost on {self._record.order.draw.describe(block)}"
                ". The simulator may crash, hang or run out of memory there: run it with "
                "da.Local() to see why. If it is only slow, raise Ray(timeout=...). "
                f"The last loss: {reason}"
            )
