"""The units of work that a backend runs: a graph, the weights to run it on, and its scalars."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_optim.lowering.arrays import Tensor
from keras_optim.lowering.lowered import GRADIENT, Lowered

Variable = Any


class Table(NamedTuple):
    """The scalars of one update."""

    #: A row for each setting. Column 0 is the optimizer's own, and each weight has one more.
    settings: Tensor
    #: Scalars that all weights share, such as the global norm. They are on the weights' device.
    shared: dict[str, Tensor]


class Job:
    """One graph to run on weights that are on one device.

    Args:
        variables: Each weight's variables, by their names in the graph.
        positions: Where each weight's gradient is in the list that the step is given.
    """

    def __init__(
        self,
        lowered: Lowered,
        variables: Sequence[Mapping[str, Variable]],
        positions: Sequence[int],
    ) -> None:
        self.lowered = lowered
        self.variables = {
            name: [each[name] for each in variables]
            for name in lowered.whole.tensors
            if name != GRADIENT
        }
        self.weights = [each["weight"] for each in variables]
        self.positions = tuple(positions) if GRADIENT in lowered.whole.tensors else ()
        #: The backend's cache of what it compiles for this job.
        self.cache: dict[Any, Any] = {}


class JobList(list[Job]):
    """Jobs that run within one step, on the same gradients and settings."""

    def __init__(self, jobs: Sequence[Job] = ()) -> None:
        super().__init__(jobs)
        self.cache: dict[Any, Any] = {}


class Way(NamedTuple):
    """How a job runs, for `explain`."""

    name: str
    #: Why the job can't use the fastest implementation for its device, or None if it does.
    reason: str | None = None
