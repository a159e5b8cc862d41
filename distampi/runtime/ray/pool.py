"""The pool on Ray: broadcast a request, schedule it, and add the actors' totals up as a tree."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import ray
from ray.exceptions import RayError

from distampi.core.batch import Tally
from distampi.core.errors import ClusterError
from distampi.data.source import Source
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Ray
from distampi.runtime.pool import Order, add
from distampi.runtime.ray import shipping
from distampi.runtime.ray.actor import Request
from distampi.runtime.ray.connection import connected
from distampi.runtime.ray.schedule import OVERDUE_SECONDS, RETRIES, Record, Schedule
from distampi.runtime.ray.workers import Member, Workers, outcome
from distampi.system import machine

#: The most totals that an actor adds at once, and that the head ever receives for one sum.
FAN_IN, HEAD_FAN_IN = 16, 4

#: Workers that outlive a pool, by their settings and device, and what stops them.
Lease = tuple[dict[tuple[Ray, Device], Workers], ExitStack]
Totals = list[tuple[Member, Any]]


@contextmanager
def ray_pool(
    settings: Ray, source: Source, code: Any, device: Device, lease: Lease | None
) -> Iterator["RayPool"]:
    # Functions travel with each order. Sent now too, one that cannot travel is found at once.
    cargo = source, list(filter(callable, code))
    grouped = device == "cpu" and getattr(source, "repeatable", True)
    with shipping.packed(cargo, source.name, code) as packed, ExitStack() as own:
        groups, exits = lease or ({}, own)
        if workers := groups.get((settings, device)):
            workers.reassign(packed)
        else:
            exits.enter_context(connected(settings, device))
            workers = groups[settings, device] = Workers(settings, packed, device, grouped=grouped)
            exits.callback(workers.stop_all)
        with machine.blas_threads(1):
            workers.assemble()
            yield RayPool(workers, settings)


class RayPool:
    def __init__(self, workers: Workers, settings: Ray) -> None:
        self.workers, self._settings = workers, settings
        self._records: dict[bool, Record] = {}
        #: The totals that the head has received.
        self.received = 0

    @property
    def device(self) -> Device:
        return self.workers.device

    @property
    def recoveries(self) -> int:
        return self.workers.losses

    @property
    def threads(self) -> int:
        return sum(member.info.cpus for member in self.workers.members) or self._settings.cpus

    def capacity(self) -> int:
        return self.workers.capacity()

    def _record(self, order: Order) -> Record:
        kept = bool(order.key)
        before = self._records.get(kept)
        if before and before.order.draw is order.draw and before.order.key == order.key:
            if before.order is not order:  # new targets: each block stays with its actor
                before.order, before.reference = order, ray.put(order)
        else:
            self._records[kept] = record = Record(order, ray.put(order))
            if before and before.order.draw.rows(1) == order.draw.rows(1):
                record.hints = before.paces
            if kept:
                for member in self.workers.members:
                    member.holds.clear()
        return self._records[kept]

    def sum(
        self, order: Order, blocks: range, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[Any, Tally]:
        record = self._record(order)
        request = ray.put(Request([record.reference], function, args))
        schedule = Schedule(self.workers, self._settings, record, request, function, blocks)
        fruitless = 0
        while fruitless < RETRIES:
            totals, losses = schedule.totals(), self.workers.losses
            if (result := self._reduce(list(totals.items()))) is not None:
                return result
            # Something was lost on the way up. Actors keep their totals, so only a dead one's
            # share is redone.
            pings = {member: member.handle.ping.remote() for member in totals}
            answered = self._await(list(pings.values()))
            for member, ping in pings.items():
                if ping not in answered:
                    schedule.lose(member, "it stopped answering")
                elif isinstance(error := outcome(ping), RayError):
                    schedule.lose(member, error)
            schedule.forget_totals()
            fruitless += self.workers.losses == losses
        raise ClusterError(
            f"The workers answer, but their sums failed to arrive {RETRIES} times. Check that the "
            "nodes can reach each other's object stores, or raise Ray(timeout=...)."
        )

    def _await(self, references: list[Any]) -> set[Any]:
        seconds = self._settings.timeout or OVERDUE_SECONDS
        return set(ray.wait(references, num_returns=len(references), timeout=seconds)[0])

    def _results(self, references: list[Any]) -> list[Any] | None:
        if len(self._await(references)) < len(references):
            return None
        results = [outcome(reference) for reference in references]
        return None if any(isinstance(result, RayError) for result in results) else results

    def _reduce(self, totals: Totals) -> Any:
        """The sum of the totals, or None if one was lost. Each node adds up its own first."""
        while len(totals) > HEAD_FAN_IN:
            receipts, above = [], []
            for group in _groups(totals):
                leader, total = group[0]
                if len(group) > 1:
                    combine = leader.handle.combine.options(num_returns=2)
                    receipt, total = combine.remote(*(part for _, part in group))
                    receipts.append(receipt)
                above.append((leader, total))
            if self._results(receipts) is None:
                return None
            totals = above
        self.received += len(totals)
        results = self._results([total for _, total in totals])
        return None if results is None else reduce(add, results)


def _groups(totals: Totals) -> list[Totals]:
    """The groups for one level of the tree: within nodes until each has one total, then across."""
    nodes: dict[str, Totals] = {}
    for member, total in totals:
        nodes.setdefault(member.info.node, []).append((member, total))
    lots = list(nodes.values()) if len(nodes) < len(totals) else [totals]
    return [lot[start : start + FAN_IN] for lot in lots for start in range(0, len(lot), FAN_IN)]
