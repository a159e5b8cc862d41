"""The actors of a run: hiring them, replacing those that are lost, and growing with the cluster."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import (
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
    UnserializableException,
)

from distampi.errors import ClusterError, DistampiError
from distampi.problems.checker import refuse_repeats
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Ray
from distampi.runtime.ray.actor import Actor, Badge, Failure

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
    #: The crew's losses when it was sent the last call that it answered. If there have been
    #: more since, it may have died with them.
    vouched: int = 0


def outcome(reference: Any) -> Any:
    """The result of a finished call, or the `RayError` that says why its actor is lost.

    The user's own exceptions are raised, with their traceback. A retry would only repeat them.
    """
    try:
        result = ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, DistampiError):
            raise error.cause from None
        # Not any RayError: Ray puts one in the place of an exception that it cannot pickle.
        if isinstance(error.cause, ObjectLostError | OutOfMemoryError | RayActorError):
            return error.cause  # an argument was lost with its node
        raise
    except UnserializableException:
        raise
    except RayError as error:
        return error
    if isinstance(result, Failure):
        raise result.exception()
    return result


def finished(references: list[Any], seconds: float) -> list[Any]:
    """Wait a while for one call to end, and return all that have."""
    ready = ray.wait(references, timeout=seconds)[0]
    if ready and len(references) > 1:
        return ray.wait(references, num_returns=len(references), timeout=0)[0]
    return ready


class Crew:
    def __init__(self, settings: Ray, packed: bytes, device: Device) -> None:
        self.device, self._demand = device, settings.demand(device)
        self.members: list[Member] = []
        self.losses = 0
        self._settings, self._source = settings, ray.put(packed)
        self._class = ray.remote(Actor).options(**self._demand._asdict(), max_restarts=0)
        self._starting: dict[Any, Any] = {}
        self._failed_start: RayError | None = None
        self._next_census = self._staffed = 0.0
        self._wanted = 0
        self._noises: list[str] = []

    def _room(self, *, eventually: bool = False) -> int:
        """How many actors the nodes hold, now or after any autoscaling."""
        now = sum(self._demand.fitting(n["Resources"]) for n in ray.nodes() if n["Alive"])
        if not eventually:
            return now
        most = ray._private.state.state.get_max_resources_from_cluster_config() or {}
        return max(now, self._demand.fitting(most))

    def assemble(self) -> None:
        """Wait for the first workers. Ray would leave any that do not fit pending for ever."""
        asked, began = self._settings.workers or self._demand.num_gpus, time.monotonic()
        while asked > (room := self._room(eventually=True)):
            if time.monotonic() - began > min(GRACE_SECONDS, self._settings.wait):
                raise ClusterError(
                    f"The cluster can never give {asked} workers of {self._demand} "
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
        if now > self._next_census:
            self._wanted = self._settings.workers or max(1, self._room())
            # Listing a large cluster is slow, so it gets a fixed share of the head's time.
            self._next_census = now + max(_CENSUS_SECONDS, 50 * (time.monotonic() - now))
        for _ in range(self._wanted - len(self.members) - len(self._starting)):
            self._start(self._class.remote())
        if self._starting:
            for reference in finished(list(self._starting), seconds):
                self._welcome(reference)
        if self.members:
            self._staffed = now
        elif now - self._staffed > self._settings.wait:
            raise self._failure()

    def _start(self, handle: Any) -> None:
        self._starting[handle.start.remote(self._source, self._settings, self.device)] = handle

    def _handles(self) -> list[Any]:
        return [member.handle for member in self.members] + [*self._starting.values()]

    def reassign(self, packed: bytes) -> None:
        """Start the same actors afresh on another source. They must be assembled again."""
        handles, self._noises = self._handles(), []
        self._source, self.members, self._starting, self.losses = ray.put(packed), [], {}, 0
        for handle in handles:
            handle.close.remote()
            self._start(handle)

    def _failure(self) -> ClusterError:
        if self._failed_start:
            return ClusterError(
                "Workers die as they start. Check that every node has distampi and enough memory, "
                f"or use `distampi submit`, which ships it. The last said: {self._failed_start}"
            )
        return ClusterError(
            f"No worker could be started in {self._settings.wait:g} s. Other jobs may hold the "
            "cluster's CPUs or GPUs: see `ray status`, or raise Ray(wait=...)."
        )

    def _welcome(self, reference: Any) -> None:
        badge = outcome(reference)
        handle = self._starting.pop(reference)
        if not isinstance(badge, RayError):
            self.members.append(Member(handle, badge))
            self._failed_start = None
            if badge.noise:
                self._noises.append(badge.noise)
                refuse_repeats(self._noises)
            return
        ray.kill(handle)
        self._failed_start = badge
        # The constructor is empty, so it fails only where distampi cannot be imported.
        if getattr(badge, "actor_init_failed", False) and not self.members:
            raise self._failure()

    def dismiss(self, member: Member, reason: object) -> None:
        """Give a worker up. It is killed, because one that was only frozen would carry on."""
        node, pid, *_ = member.badge
        why = str(reason).strip().partition("\n")[0]
        logger.warning("lost worker %d on node %.8s; rebuilding its blocks (%s)", pid, node, why)
        ray.kill(member.handle)
        self.members.remove(member)
        self.losses += 1
        self._staffed = time.monotonic()

    def capacity(self) -> int:
        """The bytes of batches that the members can hold. Those of a node share its disk."""
        while not self.members:
            self.tend(0.2)
        disks = {member.badge.node: member.badge.disk for member in self.members}
        return sum(member.badge.memory for member in self.members) + sum(disks.values())

    def disband(self) -> None:
        try:
            with suppress(RayError):
                closing = [member.handle.close.remote() for member in self.members]
                ray.wait(closing, num_returns=len(closing), timeout=1.0)
        finally:
            for handle in self._handles():
                ray.kill(handle)
