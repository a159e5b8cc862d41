"""The actors of a run: hiring them, replacing those that are lost, and growing with the cluster."""

import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, UnserializableException

from distampi.errors import ClusterError, DistampiError
from distampi.runtime.clusters import Ray
from distampi.runtime.ray.actor import Actor, Badge

logger = logging.getLogger("distampi")

#: How long the first workers wait for the rest, and a fixed cluster gets to grow to the size asked.
GRACE_SECONDS = 15.0
_CENSUS_SECONDS = 1.0


@dataclass(eq=False)
class Member:
    handle: Any
    badge: Badge
    #: The blocks of the current order that it holds.
    holds: list[range] = field(default_factory=list)


def outcome(reference: Any) -> Any:
    """The result of a finished call, or the `RayError` that says why its actor is lost.

    The user's own exceptions are raised, with their traceback. A retry would only repeat them.
    """
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, DistampiError):
            raise error.cause from None
        if isinstance(error.cause, RayError) and not isinstance(
            error.cause, UnserializableException
        ):
            return error.cause  # an argument was lost with its node
        raise
    except UnserializableException:
        raise
    except RayError as error:
        return error


class Crew:
    def __init__(self, settings: Ray, packed_source: bytes) -> None:
        self.members: list[Member] = []
        self.losses = 0
        self._settings, self._source = settings, ray.put(packed_source)
        self._class = ray.remote(Actor).options(num_cpus=settings.cpus, max_restarts=0)
        self._starting: dict[Any, Any] = {}
        self._failed_starts = 0
        self._counted = self._staffed = 0.0
        self._wanted = 0

    def _room(self, *, eventually: bool = False) -> int:
        """How many actors the nodes hold, now or after any autoscaling."""
        cpus = self._settings.cpus
        now = sum(int(n["Resources"].get("CPU", 0) // cpus) for n in ray.nodes() if n["Alive"])
        if not eventually:
            return now
        most = ray._private.state.state.get_max_resources_from_cluster_config() or {}
        return max(now, int(most.get("CPU", 0) // cpus))

    def assemble(self) -> None:
        """Wait for the first workers. Ray would leave any that do not fit pending for ever."""
        asked, began = self._settings.workers or 0, time.monotonic()
        while asked > (room := self._room(eventually=True)):
            if time.monotonic() - began > min(GRACE_SECONDS, self._settings.wait):
                raise ClusterError(
                    f"The cluster can never give {asked} workers of {self._settings.cpus} CPU "
                    f"each; it has room for {room}. Ask for fewer, or add nodes."
                )
            time.sleep(0.5)
        self._staffed, first = time.monotonic(), None
        while not first or (self._starting and time.monotonic() - first < GRACE_SECONDS):
            self.tend(0.2)
            first = first or (time.monotonic() if self.members else None)

    def tend(self, seconds: float = 0.0) -> None:
        """Hire up to the size wanted, and take on those that are ready, waiting a while for one."""
        now = time.monotonic()
        if now - self._counted > _CENSUS_SECONDS:
            self._counted = now
            self._wanted = self._settings.workers or max(1, self._room())
        for _ in range(self._wanted - len(self.members) - len(self._starting)):
            handle = self._class.remote()
            start = handle.start.remote(self._source, self._settings, self._settings.spill)
            self._starting[start] = handle
        if self._starting:
            ray.wait(list(self._starting), timeout=seconds)
            for reference in ray.wait(
                list(self._starting), num_returns=len(self._starting), timeout=0
            )[0]:
                self._welcome(reference)
        if self.members:
            self._staffed = now
        elif now - self._staffed > self._settings.wait:
            raise ClusterError(
                f"No worker could be started in {self._settings.wait:g} s. Other jobs may hold the "
                "cluster's CPUs: see `ray status`, or raise Ray(wait=...)."
            )

    def _welcome(self, reference: Any) -> None:
        badge = outcome(reference)
        handle = self._starting.pop(reference)
        if not isinstance(badge, RayError):
            self.members.append(Member(handle, badge))
            self._failed_starts = 0
            return
        ray.kill(handle)
        self._failed_starts += 1
        if self._failed_starts > 5 * self._wanted and not self.members:
            raise ClusterError(
                "Workers keep dying as they start. Check that every node has distampi and enough "
                f"memory, or use `distampi submit`, which ships it. The last said: {badge}"
            )

    def dismiss(self, member: Member, reason: object) -> None:
        """Give a worker up. It is killed, because one that was only frozen would carry on."""
        logger.warning("lost a worker; rebuilding its blocks (%s)", str(reason).splitlines()[0])
        ray.kill(member.handle)
        self.members.remove(member)
        self.losses += 1
        self._staffed = time.monotonic()

    def capacity(self) -> int:
        """The bytes of batches that the members can hold. Those of a node share its disk."""
        disks = Counter({member.badge.node: member.badge.disk for member in self.members})
        return sum(member.badge.memory for member in self.members) + disks.total()

    def disband(self) -> None:
        try:
            with suppress(RayError):
                closing = [member.handle.close.remote() for member in self.members]
                ray.wait(closing, num_returns=len(closing), timeout=1.0)
        finally:
            for handle in [member.handle for member in self.members] + [*self._starting.values()]:
                ray.kill(handle)
