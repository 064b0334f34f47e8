"""Follows a hand-written training loop."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_optim.backends.base import Tensor, Variable
from keras_optim.interop import keras_internals
from keras_optim.tracking.callback import backends
from keras_optim.tracking.callback.backends import Values
from keras_optim.tracking.callback.recorder import StepReport
from keras_optim.tracking.callback.session import Session
from keras_optim.tracking.callback.structure import Candidate

Optimizers: TypeAlias = keras.Optimizer | Mapping[str, keras.Optimizer]
#: What `stateless_apply` returns: the weights, and the optimizer's variables.
Applied = tuple[Sequence[Tensor], Sequence[Tensor]]


def candidates(optimizers: Optimizers) -> list[Candidate]:
    if isinstance(optimizers, Mapping):
        found = [Candidate(each, f"/{name}") for name, each in optimizers.items()]
    else:
        found = [Candidate(optimizers, "")]
    if not found or not all(isinstance(each.optimizer, keras.Optimizer) for each in found):
        raise TypeError(
            "`optimizer` must be a Keras optimizer, or a dict of them by name. "
            f"Received: optimizer={optimizers!r}"
        )
    return found


class TrackedLoop:
    """The object that `MLflowLogger.track` yields. In a distributed job, only one process logs."""

    def __init__(
        self, session: Session | None, followed: list[Candidate], model: keras.Model | None
    ) -> None:
        self._session, self._followed, self._model = session, followed, model
        self._layout: Values | None = None
        self._state = Values()
        self.steps = 0
        if session:
            session.recorder.follow(followed)
            engines = [each.engine for each in session.recorder.followed if each.engine]
            if any(engine.has_unwatched_trace for engine in engines):
                backends.forget_traces()
            session.recorder.prepare(self._state, self._weights, 1)

    def _weights(self) -> list[Variable]:
        return self._model.trainable_weights if self._model else []

    def step(self, *, state: Applied | Mapping[str, Applied] | None = None, **losses: Any) -> None:
        """Call this after each batch's updates, outside any compiled function.

        Args:
            state: With `stateless_apply`, the pair that it returned. With several optimizers, a
                dict of such pairs by their names.
            **losses: The batch's losses, or any other scalars, by name.
        """
        if not self._session:
            return
        for name, value in losses.items():
            if tuple(np.shape(value)) != ():
                raise ValueError(f"`{name}` must be a scalar. Received shape {np.shape(value)}")
        recorder = self._session.recorder
        self._state = Values() if state is None else self._hold(state)
        if not self.steps:
            if state is not None:
                recorder.recount(self._state)
            self._session.choose_first_step(is_resumed=recorder.batches > 0)
        self.steps += 1
        step = StepReport(
            lambda _: {name: backends.number(value) for name, value in losses.items()}
        )
        recorder.record(self._state, step)
        recorder.prepare(self._state, self._weights, 1)

    def epoch(self, **metrics: Any) -> None:
        """Log metrics such as `val_loss` at the current step."""
        if self._session:
            self._session.end_epoch(metrics)

    def _hold(self, state: Applied | Mapping[str, Applied]) -> Values:
        is_named = isinstance(state, Mapping)
        pairs = (
            {f"/{k}": v for k, v in state.items()} if isinstance(state, Mapping) else {"": state}
        )
        if pairs.keys() != {each.suffix for each in self._followed}:
            raise ValueError(
                "`state` must be one pair for one optimizer, and a dict with the same names for a "
                f"dict of them. Received: {list(state) if is_named else type(state).__name__}"
            )
        groups = [group for each in self._followed for group in pairs[each.suffix]]
        if self._layout is None:
            optimizers = [each.optimizer for each in self._followed]
            variables = [g for o in optimizers for g in (keras_internals.weights(o), o.variables)]
            expected, given = list(map(len, variables)), list(map(len, groups))
            if expected != given:
                raise ValueError(
                    "`state` must be the weights and the optimizer's variables, as "
                    f"`stateless_apply` returns them: lists of {expected} values, not of {given}."
                )
            self._layout = Values.laid_out(variables)
        return self._layout.holding(groups)

    def has_stale_model(self) -> bool:
        """Whether the trained weights are in the loop's state, but were never put in the model."""
        pairs = [(each.value, self._state.of(each)) for each in self._weights()]
        return bool(self._state.groups) and any(
            own is not trained and (own.is_deleted() or not np.array_equal(own, trained, True))
            for own, trained in pairs
        )
