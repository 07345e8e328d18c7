"""Tasks in other processes, so that a crash, a hang or a fault on the GPU costs one task alone."""

import math
import multiprocessing
import time
import traceback
from collections import deque
from multiprocessing.connection import wait
from typing import NamedTuple

import torch


class Lost(NamedTuple):
    """The last message of a task that raised, died or hung."""

    reason: str


def _serve(connection, healthy):
    torch.set_num_threads(1)
    for function, *arguments in iter(connection.recv, None):
        try:
            result = function(*arguments, tell=lambda message: connection.send((message, False, True)))
        except Exception:
            result = Lost(traceback.format_exc())
        connection.send((result, True, healthy(result)))


class _Worker:
    def __init__(self, healthy):
        self.connection, theirs = multiprocessing.Pipe()
        # A process that has seen a GPU cannot use it after a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
        self.process = context.Process(target=_serve, args=(theirs, healthy), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, task):
        self.task, self.heard = task, time.monotonic()
        self.connection.send(task)

    def receive(self):
        """A message, whether it ends the task, and whether the worker can take another."""
        self.heard = time.monotonic()
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Lost(f"the process died with exit code {self.process.exitcode}"), True, False

    def stop(self):
        self.process.kill()
        self.process.join()


class Workers:
    """A task is a function and its arguments. A worker is replaced unless `healthy(result)` holds in it."""

    def __init__(self, count, patience, healthy):
        self._count, self._patience, self._healthy, self._idle = count, patience, healthy, []

    def run(self, tasks, count=None, deadline=math.inf):
        """Yields (task, message) for all that a task tells, and then for its result.

        `count` overrides how many run at once. When `time.monotonic()` passes `deadline`, all work is dropped.
        """
        waiting, busy = deque(tasks), []
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < (count or self._count):
                busy.append(self._idle.pop() if self._idle else _Worker(self._healthy))
                busy[-1].start(waiting.popleft())
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if worker.connection in ready:
                    message, last, usable = worker.receive()
                elif time.monotonic() - worker.heard > self._patience:
                    message, last, usable = Lost(f"it did not finish in {self._patience} s"), True, False
                else:
                    continue
                yield worker.task, message
                if last:
                    busy.remove(worker)
                    self._idle.append(worker) if usable else worker.stop()
        for worker in busy:
            worker.stop()

    def close(self):
        while self._idle:
            self._idle.pop().stop()
