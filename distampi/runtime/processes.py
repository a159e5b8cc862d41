"""A machine's cores as processes, for work that threads would share badly.

Each child is a `ThreadPool` of one thread. It keeps the blocks that it made, and a running total.
"""

import logging
import math
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import reduce
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from distampi.core.batch import Tally
from distampi.core.errors import ProblemError
from distampi.data.simulated import Simulated
from distampi.data.source import Source
from distampi.problems.checker import check
from distampi.rkhs.devices import Device
from distampi.runtime.failure import Failure
from distampi.runtime.modules import by_value
from distampi.runtime.pool import Order, add
from distampi.runtime.threads import ThreadPool
from distampi.system import budget, compiling, machine

logger = logging.getLogger("distampi")

#: A step that computes for so many seconds is taken to hold Python's lock.
INTERPRETED = 2e-6
#: The seconds of such steps that are worth the start of the processes.
WORTH = 4.0
#: What an idle worker process needs, with its libraries and compiled loops.
WORKER_BYTES = 300 * 2**20
#: How often a wait looks at the budget of time.
_POLL_SECONDS = 0.1


class ProcessLost(ProblemError):
    """A child has died."""


class _Job(NamedTuple):
    """Add these blocks to the total. The first two fields are pickles, and empty if unchanged."""

    order: bytes
    task: bytes
    blocks: list[int]
    report: bool


def serve(descriptor: int) -> None:
    """A child's life. It ends when the other end closes, however the parent went."""
    link, child = Connection(descriptor), _Child()
    with suppress(EOFError, OSError):
        while message := link.recv():
            try:
                reply = child.work(message) if isinstance(message, _Job) else child.open(*message)
            except Exception as error:
                reply = Failure.of(error)
            link.send(reply)


class _Child:
    def open(self, packed: bytes, room: int, spill: str) -> bool:
        source = cloudpickle.loads(packed)
        if isinstance(source, Simulated) and source.fingerprint:
            trial = check(cloudpickle.loads(packed).simulator)
            if trial != (True, source.fingerprint):
                raise ProblemError(f"{source.name} gives other numbers in another process.")
        compiling.warm_up()
        self._pool = ThreadPool(source, 1, room, spill, "cpu").__enter__()
        return True

    def work(self, job: _Job) -> Any:
        if job.order:
            self._order = cloudpickle.loads(job.order)
        if job.task:
            (self._function, self._args), self._total = cloudpickle.loads(job.task), None
        if job.blocks:
            part = self._pool.sum(self._order, job.blocks, self._function, self._args)
            self._total = add(self._total, part)
        return self._total if job.report else None


class ProcessPool(ThreadPool):
    """Threads, until it is started or the simulator shows that processes would pay."""

    def __init__(
        self,
        source: Source,
        threads: int | None,
        room: int,
        spill: str | None,
        device: Device,
        code: Any,
    ) -> None:
        """`code` lists the user's objects, whose modules the children get as they are now."""
        super().__init__(source, threads, room, spill, device)
        self._room, self._spill, self._code = room, spill, code
        self._links: list[Connection] = []
        self._children = self._exits.enter_context(ExitStack())
        self._possible = self.threads > 1 and device == "cpu" and os.name == "posix"
        self._possible &= None not in self._copies
        #: The seconds of interpreted steps so far, and the last order that each child was sent.
        self._spent, self._known = 0.0, dict[Connection, Order]()
        #: The key of the blocks that the children hold, and who holds each.
        self._theirs, self._owners = 0, dict[int, Connection]()

    def start(self) -> None:
        """If the source cannot be sent, or is not itself there, the threads go on.

        The processes take at most half of the free memory.
        """
        count = min(self.threads, machine.free_memory() // (2 * WORKER_BYTES))
        if not self._possible or count < 2:
            return
        self._possible, root = False, Path(self._spill or tempfile.gettempdir()).expanduser()
        root.mkdir(parents=True, exist_ok=True)
        folder = self._children.enter_context(tempfile.TemporaryDirectory("", "distampi-", root))
        self._children.enter_context(by_value(self._code, cloudpickle))
        try:
            opening = cloudpickle.dumps(self._source), self._room // count, folder
            links = [self._spawn() for _ in range(count)]
            for link in links:
                link.send(opening)
            for link in links:
                self._reply(link)
            self._links = links
        except Exception as error:
            self._children.close()
            logger.info("simulating on threads, since processes cannot be used: %s", error)

    def _spawn(self) -> Connection:
        ours, theirs = Pipe()
        script = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"  # the parent's job
        script += f"from {__name__} import serve; serve({theirs.fileno()})"
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
            )
        for close in child.wait, child.kill, ours.close:
            self._children.callback(close)
        return ours

    def _reply(self, link: Connection) -> Any:
        try:
            reply = link.recv()
        except (EOFError, OSError):
            raise ProcessLost(
                f"A process that simulates {self._source.name} has died. It may have crashed or "
                "run out of memory: run it with da.Local(threads=1) to see why."
            ) from None
        if isinstance(reply, Failure):
            raise reply.exception()
        return reply

    def _suits(self, order: Order) -> bool:
        """Whether the children do this order. Blocks that are kept stay where they were made."""
        if order.key and order.key in (self._key, self._theirs):
            return order.key == self._theirs
        if self._possible and isinstance(self._source, Simulated) and order.draw.simulates:
            each = self._source.simulator.pace.computing
            steps = order.draw.n * getattr(order.draw, "steps", 1)
            self._spent += each * steps if each > INTERPRETED else 0.0
            if self._spent > WORTH:
                self.start()
        if self._links and order.key:
            self.cache.clear()
            self._theirs, self._owners = order.key, {}
        return bool(self._links and (order.key or order.draw.simulates))

    def sum(
        self,
        order: Order,
        blocks: Iterable[int],
        function: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> tuple[Any, Tally]:
        if not self._suits(order):
            return super().sum(order, blocks, function, args)
        try:
            return self._share(order, blocks, cloudpickle.dumps((function, args)))
        except BaseException:  # some replies are still to come, so the children are of no more use
            self._children.close()
            self._links, self._theirs, self._known, self._possible = [], 0, {}, True
            raise

    def _share(self, order: Order, blocks: Iterable[int], task: bytes) -> tuple[Any, Tally]:
        own, free = {link: list[int]() for link in self._links}, deque[int]()
        for block in blocks:
            owner = self._owners.get(block) if order.key else None
            (own[owner] if owner else free).append(block)
        stale = any(self._known.get(link) is not order for link in own)
        pickled, begun, totals = cloudpickle.dumps(order) if stale else b"", set(), []
        asked: dict[Connection, bool] = {}

        def assign(link: Connection) -> None:
            """Half a fair share of what is left, so that all finish together."""
            taken = [free.popleft() for _ in range(math.ceil(len(free) / (2 * len(own))))]
            self._owners |= dict.fromkeys(taken if order.key else (), link)
            if taken or own[link] or link in begun:
                news = pickled * (self._known.get(link) is not order), task * (link not in begun)
                with suppress(OSError):  # its reply then says that it has died
                    link.send(_Job(*news, own[link] + taken, not free))
                own[link], self._known[link], asked[link] = [], order, not free
                begun.add(link)

        for link in self._links:
            assign(link)
        while asked:
            budget.check()
            ready = wait(list(asked), _POLL_SECONDS)
            for link in [link for link in asked if link in ready]:
                totals.append(self._reply(link))
                if not asked.pop(link):
                    assign(link)
        return reduce(add, totals)
