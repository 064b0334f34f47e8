"""Workers in local processes."""

import concurrent.futures
import contextlib
import functools
import os
import subprocess
from collections.abc import Iterator
from typing import Any

import cloudpickle
import loky

from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.run import pool, startup

_VISIBLE = "CUDA_VISIBLE_DEVICES"
#: In a worker's process: the worker.
_current: list[pool.Worker] = []


def _load(packed: bytes) -> None:
    _current.append(pool.Worker(packed))


def _advance(request: pool.WorkerRequest | None) -> Any:
    return _current[0].advance(request)


def gpus() -> list[str]:
    """The GPUs that this process may use, found without initialising any."""
    if _VISIBLE in os.environ:
        return [each for each in os.environ[_VISIBLE].replace(" ", "").split(",") if each]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=30).split()
    return []


@contextlib.contextmanager
def local(plan: Plan, count: int) -> Iterator[pool.Executor]:
    setup, cards = cloudpickle.dumps(functools.partial(_load, pool.pack(plan))), gpus()

    def hire(slot: int) -> pool.Handle:
        # loky would take a model's memory for a leak, and replace the worker in mid-run.
        environment = pool.environment() | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        environment |= {_VISIBLE: cards[slot % len(cards)]} if cards else {}
        # Each worker is a pool of one, since a death breaks a whole pool and hides who died.
        process = loky.ProcessPoolExecutor(
            1, initializer=startup.start_worker, initargs=(os.getpid(), setup), env=environment
        )

        def advance(request: pool.WorkerRequest | None) -> concurrent.futures.Future[Any]:
            try:
                return process.submit(_advance, request)
            except loky.BrokenProcessPool as death:
                (call := concurrent.futures.Future[Any]()).set_exception(death)
                return call

        return pool.Handle(advance, functools.partial(process.shutdown, kill_workers=True))

    with contextlib.closing(pool.Pool(hire, lambda *_: min(count, plan.runs))) as workers:
        yield workers.execute
