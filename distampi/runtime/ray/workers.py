"""The actors of a run: starting them, replacing the lost ones, and growing with the cluster."""

import json
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.exceptions import (
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
    UnserializableException,
)
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distampi.core.errors import ClusterError, DistampiError
from distampi.problems.checker import refuse_repeats
from distampi.rkhs.devices import Device
from distampi.runtime.clusters import Ray
from distampi.runtime.failure import Failure
from distampi.runtime.ray.actor import Actor, WorkerInfo

logger = logging.getLogger("distampi")

#: How long the first workers wait for the rest, and a fixed cluster gets to grow to the size asked.
GRACE_SECONDS = 15.0
_CENSUS_SECONDS = 1.0
#: A node with more workers than this has one actor for them all.
FEW = 4


@dataclass(eq=False)
class Member:
    handle: Any
    info: WorkerInfo
    #: The blocks of the current order that it holds.
    holds: list[range] = field(default_factory=list)
    #: The losses of workers when it was sent the last call that it answered. If there have been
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


class Workers:
    def __init__(self, settings: Ray, packed: bytes, device: Device, *, grouped: bool) -> None:
        self._grouped = grouped and settings.cpus == 1
        #: The actors that serve a whole node, each with that node and its cores.
        self._whole: dict[Any, tuple[str, int]] = {}
        self.device, self._demand = device, settings.demand(device)
        self.members: list[Member] = []
        self.losses = 0
        self._settings, self._source = settings, ray.put(packed)
        self._class = ray.remote(Actor)
        self._starting: dict[Any, Any] = {}
        #: The members that are behind with a call, by its receipt, and when each is given up.
        self._benched: dict[Any, tuple[Member, float]] = {}
        self._failed_start: RayError | None = None
        self._next_census = self._staffed = 0.0
        self._wanted = 0
        self._noises: list[str] = []

    def _nodes(self) -> dict[str, int]:
        """How many workers each holds."""
        alive = (node for node in ray.nodes() if node["Alive"])
        return {node["NodeID"]: self._demand.fitting(node["Resources"]) for node in alive}

    def _room(self) -> int:
        return sum(self._nodes().values())

    def _may_grow(self, asked: int) -> bool:
        """Whether an autoscaler may make room. Only its newer version tells its limits."""
        if most := ray._private.state.state.get_max_resources_from_cluster_config():
            return self._demand.fitting(most) >= asked
        status = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
        report = status.get("autoscaler_report") or {}
        return bool(report.get("pending_nodes") or any(report.get("pending_launches", {}).values()))

    def assemble(self) -> None:
        """Wait for the first workers. Ray would leave any that do not fit pending for ever.

        They are asked for before it is judged whether they fit, since an autoscaler acts on that.
        """
        asked, began = self._settings.workers or self._demand.num_gpus, time.monotonic()
        first, at_first = None, self._room()
        while asked > (room := self._room()) <= at_first and not self._may_grow(asked):
            if time.monotonic() - began > min(GRACE_SECONDS, self._settings.wait):
                raise ClusterError(
                    f"The cluster can never give {asked} workers of {self._demand} "
                    f"each; it has room for {room}. Ask for fewer, or add nodes."
                )
            self._staffed = time.monotonic()
            self.tend(0.5)
            time.sleep(0.1)
        self._staffed = time.monotonic()
        while not first or (self._starting and time.monotonic() - first < GRACE_SECONDS):
            self.tend(0.2)
            first = first or (time.monotonic() if self.members else None)

    def _census(self) -> None:
        """Give each large node its actor, and count the workers that are left to single ones."""
        nodes, served = self._nodes(), {node for node, _ in self._whole.values()}
        wanted = self._settings.workers or max(1, self._room())
        large = [node for node, cores in nodes.items() if self._grouped and cores > FEW]
        wanted -= (single := len(self._handles()) - len(self._whole))
        free = ray._private.state.available_resources_per_node() if set(large) - served else {}
        for node in sorted(large, key=lambda node: (node not in served, -nodes[node])):
            if (share := min(nodes[node], wanted)) <= FEW:
                break
            wanted -= share
            if node not in served and (cpus := min(share, int(free.get(node, {}).get("CPU", 0)))):
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                handle = self._class.options(num_cpus=cpus, scheduling_strategy=there).remote()
                self._whole[handle] = node, cpus
                self._start(handle)
        self._wanted = wanted + single

    def tend(self, seconds: float = 0.0) -> None:
        """Start as many as are wanted, and take on the ready ones, waiting a while for one."""
        now = time.monotonic()
        self._recall(now)
        if now > self._next_census:
            self._census()
            # Listing a large cluster is slow, so it gets a fixed share of the head's time.
            self._next_census = now + max(_CENSUS_SECONDS, 50 * (time.monotonic() - now))
        for _ in range(self._wanted + len(self._whole) - len(self._handles())):
            self._start(self._class.options(**self._demand._asdict()).remote())
        if self._starting:
            for reference in finished(list(self._starting), seconds):
                self._welcome(reference)
        elif not self.members:  # every large node is taken for now
            time.sleep(seconds)
        if self.members:
            self._staffed = now
        elif now - self._staffed > self._settings.wait:
            raise self._failure()

    def _start(self, handle: Any) -> None:
        cpus = self._whole[handle][1] if handle in self._whole else self._settings.cpus
        started = handle.start.remote(self._source, self._settings, self.device, cpus)
        self._starting[started] = handle

    def _handles(self) -> list[Any]:
        members = self.members + [member for member, _ in self._benched.values()]
        return [member.handle for member in members] + [*self._starting.values()]

    def bench(self, member: Member, receipt: Any, deadline: float) -> None:
        """Go on without a member until it has finished this call."""
        logger.info("worker %d on node %.8s is behind", member.info.pid, member.info.node)
        self.members.remove(member)
        member.holds.clear()
        self._benched[receipt] = member, deadline

    def _recall(self, now: float) -> None:
        ready = finished(list(self._benched), 0.0) if self._benched else []
        for receipt, (member, deadline) in list(self._benched.items()):
            if receipt in ready or now > deadline:
                del self._benched[receipt]
                self.members.append(member)
                if receipt not in ready:
                    self.dismiss(member, "it stopped answering")
                elif isinstance(error := outcome(receipt), RayError):
                    self.dismiss(member, error)

    def reassign(self, packed: bytes) -> None:
        """Start the same actors afresh on another source. They must be assembled again."""
        self._recall(math.inf)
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
        info = outcome(reference)
        handle = self._starting.pop(reference)
        if not isinstance(info, RayError):
            self.members.append(Member(handle, info))
            self._failed_start = None
            if info.noise:
                self._noises.append(info.noise)
                refuse_repeats(self._noises)
            return
        self._kill(handle)
        self._failed_start = info
        # The constructor is empty, so it fails only where distampi cannot be imported.
        if getattr(info, "actor_init_failed", False) and not self.members:
            raise self._failure()

    def _kill(self, handle: Any) -> None:
        self._whole.pop(handle, None)
        ray.kill(handle)

    def dismiss(self, member: Member, reason: object) -> None:
        """Give a worker up. It is killed, because one that was only frozen would carry on."""
        node, pid, *_ = member.info
        why = str(reason).strip().partition("\n")[0]
        logger.warning("lost worker %d on node %.8s; rebuilding its blocks (%s)", pid, node, why)
        self._kill(member.handle)
        self.members.remove(member)
        self.losses += 1
        self._staffed = time.monotonic()

    def capacity(self) -> int:
        """The bytes of batches that the members can hold. Those of a node share its disk."""
        while not self.members:
            self.tend(0.2)
        disks = {member.info.node: member.info.disk for member in self.members}
        return sum(member.info.memory for member in self.members) + sum(disks.values())

    def stop_all(self) -> None:
        try:
            with suppress(RayError):
                closing = [member.handle.close.remote() for member in self.members]
                ray.wait(closing, num_returns=len(closing), timeout=1.0)
        finally:
            for handle in self._handles():
                ray.kill(handle)
