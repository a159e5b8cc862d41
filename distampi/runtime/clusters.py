"""Settings for where a run happens. They never change its samples, so it can resume elsewhere."""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from distampi.core.spec import Spec
from distampi.rkhs.devices import Device
from distampi.system.machine import GIB, cores, free_memory


class _Cluster(Spec):
    #: GiB of batches that each process keeps in memory. The rest spill to Arrow files.
    memory: PositiveFloat | None = None
    #: The folder that they spill to. Left out, it is the system's temporary folder.
    spill: str | None = None

    def budget(self, neighbours: int = 1) -> int:
        """The bytes for batches, in a process that shares its machine with others like it."""
        if self.memory:
            return int(self.memory * GIB)
        return min(GIB, free_memory() // (4 * neighbours))


class Local(_Cluster):
    """This process, on `threads` threads: all its cores by default. Each steps its own deep copy.

    A slow simulator in pure Python, which threads cannot speed up, moves to as many processes.
    Use `threads=1` if the simulator changes state that its copies share, such as a global.
    """

    kind: Literal["local"] = "local"
    threads: PositiveInt | None = None


class Ray(_Cluster):
    """Ray's workers: so many, with `cpus` cores each. By default they fill the cluster.

    The workers of a large node are processes behind one actor, so the head has few to call.

    It joins the cluster at `address`, the one that this process is in, or one that runs on this
    machine. With none to join, it starts a private one on loopback and stops it afterwards.

    With `device="cuda"`, each worker also takes one GPU.

    `timeout` is the seconds that a worker may be overdue before it is replaced. `wait` is the
    seconds to wait for a first worker, at the start or after losing them all.
    """

    kind: Literal["ray"] = "ray"
    workers: PositiveInt | None = None
    address: str | None = None
    cpus: PositiveInt = 1
    timeout: PositiveFloat | None = None
    wait: PositiveFloat = 600.0

    def worker_budget(self) -> int:
        """The bytes for one worker's batches, on a node that is full of them."""
        return self.budget(max(1, cores() // self.cpus))

    def demand(self, device: Device) -> "Demand":
        return Demand(self.cpus, int(device == "cuda"))


class Demand(NamedTuple):
    """What one worker takes of a Ray cluster. The names are those of Ray's options."""

    num_cpus: int
    num_gpus: int

    def __str__(self) -> str:
        return f"{self.num_cpus} CPU" + " and 1 GPU" * self.num_gpus

    def fitting(self, resources: Mapping[str, float]) -> int:
        """How many workers these resources hold."""
        amounts = zip(("CPU", "GPU"), self, strict=True)
        return min(int(resources.get(name, 0) // each) for name, each in amounts if each)


Cluster = Annotated[Local | Ray, Field(discriminator="kind")]
