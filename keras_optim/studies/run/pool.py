"""Hands requests to workers, and starts a request again if its worker dies."""

import collections
import concurrent.futures
import contextlib
import io
import os
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import cloudpickle
import keras

from keras_optim.interop import keras_internals
from keras_optim.studies.errors import StudyError, blaming, summarize
from keras_optim.studies.plan import sources
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.records.runs import RunReport
from keras_optim.studies.run import startup
from keras_optim.studies.run.runner import Runner

#: How often a request is started again after its process died.
RETRIES = 2


class WorkerRequest(NamedTuple):
    """A method of `Runner`, and its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()
    arm: str = ""
    #: How many workers have died while they did it.
    deaths: int = 0

    def start(self, runner: Runner) -> Iterator[Any]:
        return getattr(runner, self.method)(*self.arguments)


#: Does the requests and yields what they yield, in any order between requests.
Executor = Callable[[list[WorkerRequest]], Generator[Any, None, None]]


@contextlib.contextmanager
def in_this_process(plan: Plan) -> Iterator[Executor]:
    with contextlib.closing(Runner(plan)) as runner:
        yield lambda requests: (each for request in requests for each in request.start(runner))


class Worker:
    """Runs in a worker process. It holds the plan, and the request that it is in the middle of."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._runner: Runner | None = None
        self._request: Iterator[Any] = iter(())

    def advance(self, request: WorkerRequest | None) -> Any:
        """What a new request yields first, or the current one next. None once it is done."""
        try:
            if request is not None:
                self._request = request.start(self._runner or self._unpack())
            return next(self._request, None)
        except Exception as error:  # Returned, as a pool would wrap it in its own traceback.
            return error if isinstance(error, StudyError) else StudyError(summarize(error))

    def _unpack(self) -> Runner:
        floatx, dtype_policy, pickled = cloudpickle.loads(self._packed)
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(dtype_policy)
        self._packed, self._runner = b"", Runner(cloudpickle.loads(pickled))
        return self._runner


def _dataset_from(graph: bytes, spec: Any) -> Any:
    import tensorflow as tf

    return tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), spec)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """`tf.data` travels as its graph."""
        tf = sys.modules.get("tensorflow")
        if not (tf and sources.is_tf_data(type(value)) and isinstance(value, tf.data.Dataset)):
            return super().reducer_override(value)
        variant = tf.data.experimental.to_variant(value)
        graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1).numpy()
        if b"PyFunc" in graph:
            advice = "Give a function that returns it."
            raise StudyError(f"A `tf.data` pipeline that calls Python can't be sent. {advice}")
        return _dataset_from, (graph, value.element_spec)


def pack(plan: Plan) -> bytes:
    with blaming(f"Packing '{plan.problem.name}' for the workers"):
        _Pickler(pickled := io.BytesIO()).dump(plan)
    settings = keras.config.floatx(), keras.config.dtype_policy().name
    return bytes(cloudpickle.dumps((*settings, pickled.getvalue())))


def environment() -> dict[str, str]:
    quiet = ("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "MLFLOW_DISABLE_AGENT_HINT")
    inherited = {name: os.environ[name] for name in quiet if name in os.environ}
    own = {"MLFLOW_DISABLE_TELEMETRY": "true", **keras_internals.worker_environment()}
    return inherited | own | startup.SHARING


class Handle(NamedTuple):
    """The main process's link to a worker. A future that raises means that the worker has died."""

    advance: Callable[[WorkerRequest | None], Future[Any]]
    stop: Callable[[], Any]


class Pool:
    """`wanted` gives the number of workers, from how many are up and how many requests wait."""

    def __init__(self, hire: Callable[[int], Handle], wanted: Callable[[int, int], int]) -> None:
        self._hire, self._wanted = hire, wanted
        self._handles: dict[int, Handle] = {}
        #: The workers that are up, each with the arm that it trained last and so has compiled.
        self._up: dict[int, str | None] = {}
        #: Each unanswered call, with its worker and its request. A worker's first call has none.
        self._calls: dict[Future[Any], tuple[int, WorkerRequest | None]] = {}
        self._failed_starts = 0

    def close(self) -> None:
        for handle in self._handles.values():
            handle.stop()

    def execute(self, requests: list[WorkerRequest]) -> Generator[Any, None, None]:
        waiting = collections.deque(requests)
        while waiting or self._busy():
            for slot in range(self._wanted(len(self._up), len(waiting) + len(self._busy()))):
                if slot not in self._handles:
                    self._handles[slot] = self._hire(slot)
                    self._calls[self._handles[slot].advance(None)] = (slot, None)
            while waiting and (free := sorted(self._up.keys() - self._busy())):
                suited = ((s, each) for s in free for each in waiting if each.arm == self._up[s])
                new = (each for each in waiting if each.arm not in self._up.values())
                slot, request = next(suited, None) or (free[0], next(new, waiting[0]))
                waiting.remove(request)
                self._up[slot] = request.arm
                self._calls[self._handles[slot].advance(request)] = (slot, request)
            for call in concurrent.futures.wait(self._calls, return_when="FIRST_COMPLETED").done:
                yield from self._answered(call, waiting)

    def _busy(self) -> set[int]:
        return {slot for slot, request in self._calls.values() if request}

    def _answered(self, call: Any, waiting: collections.deque[WorkerRequest]) -> Iterator[Any]:
        slot, request = self._calls.pop(call)
        if death := call.exception():
            self._handles.pop(slot).stop()
            self._up.pop(slot, None)
            self._failed_starts += request is None
            if request and request.deaths < RETRIES:
                waiting.appendleft(request._replace(deaths=request.deaths + 1))
            elif request and request.method == "train":
                yield RunReport(request.arguments[0], state="failed", error=summarize(death))
            elif request or (self._failed_starts > RETRIES and not self._up):
                raise StudyError(f"The workers keep dying, last with {summarize(death)}")
            return
        self._up.setdefault(slot)
        if isinstance(answer := call.result(), StudyError):
            raise answer
        if isinstance(answer, RunReport) and answer.state == "running":
            self._calls[self._handles[slot].advance(None)] = (slot, request)
        if request:
            yield answer
