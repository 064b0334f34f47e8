"""The `Recover` callback, which decides when to copy the model and when to roll it back."""

import math
from typing import Any, NamedTuple

import keras

from keras_optim import checks
from keras_optim.backends.active import backend
from keras_optim.core.optimizer import Optimizer
from keras_optim.interop import keras_internals
from keras_optim.recovery.copies import Copier, Copy
from keras_optim.recovery.losses import LossWatch

#: A new copy is only a candidate. It becomes the good copy after this many more healthy batches.
_PROBATION = 3
#: At the start and after a rollback, copies are this many batches apart. The gap then doubles.
_SHORTEST_GAP = 4


class _Position(NamedTuple):
    """Where the fit stood after a batch."""

    step: int = 0
    #: How many batches Keras' running means cover, and their values.
    averaged: int = 0
    logs: dict[str, Any] = {}  # noqa: RUF012


class Recover(keras.callbacks.Callback):
    """Rolls back to a recent good copy when training breaks, and continues with the next batch.

    Training has broken if the loss, a weight, a statistic or the optimizer's state is not finite,
    or if the loss has blown up. It works with any optimizer, and holds up to two copies of what
    trains, on the device. List it before callbacks that look at the loss after each batch.

    Args:
        every: The largest number of batches between two copies.
        tries: The number of rollbacks in a row that are allowed. After that, it restores the good
            copy and stops the fit.
        factor: Multiplies the learning rate when training breaks again soon after a rollback.
        verbose: 0 prints nothing.

    Attributes:
        events: One message for each rollback in the latest fit.
        stop_reason: Why it stopped that fit, or None.
    """

    def __init__(
        self, every: int = 100, tries: int = 5, factor: float = 0.3, verbose: int = 1
    ) -> None:
        super().__init__()
        self.every = checks.integer("every", every)
        self.tries = checks.integer("tries", tries)
        self.factor = checks.real("factor", factor, above=0.0, at_most=1.0)
        self.verbose = verbose
        self.events: list[str] = []
        self.stop_reason: str | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        model: Any = self.model
        if (
            model.built
            and model.optimizer
            and not model.optimizer.built
            and keras_internals.has_keras_step(model)
        ):
            with backend.scope_of(model):
                model.optimizer.build(model.trainable_variables)
        self.events, self.stop_reason = [], None
        self._copier = vars(model).setdefault("_keras_optim_copier", Copier(model))
        self._has_means = keras_internals.has_keras_step(model)
        self._watch = LossWatch(may_rise=not self._has_means)
        self._now, self._healthy_logs = _Position(), dict[str, Any]()
        self._good: tuple[Copy, _Position] | None = None
        self._candidate: tuple[Copy, _Position] | None = None
        self._gap = self._next_copy = min(_SHORTEST_GAP, self.every)
        self._failures = self._last_failure = 0
        self._has_new_copy = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._now = _Position(self._now.step)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # The first copy is taken this late because a callback may restore a checkpoint.
        if self._good is None:
            self._good = self._copy(), self._now
            # Ignore variables that were never finite, such as an attention mask of infinities.
            self._never_finite = self._good[0].not_finite

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        before = self._now
        now = self._now = _Position(before.step + 1, before.averaged + 1, dict(logs))
        loss = sum(
            float(value)
            for name, value in logs.items()
            if "loss" in name and not getattr(value, "ndim", 0)
        )
        if self._has_means:
            # Keras reports the running mean, so recover this batch's own loss from its change.
            loss = now.averaged * logs["loss"] - before.averaged * before.logs.get("loss", 0.0)
        trouble = self._watch.trouble(loss)
        if not trouble and self._candidate and now.step >= self._candidate[1].step + _PROBATION:
            if not self._watch.has_risen:
                self._good, self._has_new_copy = self._candidate, True
                self._watch.trust()
            self._candidate = None
        if not trouble and now.step >= self._next_copy and not self._candidate:
            trouble = self._take_candidate()
        if trouble:
            self._go_back(trouble)
            logs.update(self._now.logs or self._healthy_logs)
        else:
            self._healthy_logs = now.logs

    def on_test_begin(self, logs: Any = None) -> None:
        """Check the weights before validation. The loss shows a bad update only one batch later."""
        is_unchecked = getattr(self, "_good", None) and self._checked_at < self._now.step
        if is_unchecked and (trouble := self._trouble_in(self._copy())):
            self._go_back(trouble)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
        if logs is not None and not self._now.averaged:  # The running means have been emptied.
            logs.update(self._healthy_logs or {"loss": math.nan})

    def on_train_end(self, logs: Any = None) -> None:
        self._good = self._candidate = None

    def _copy(self) -> Copy:
        self.model  # noqa: B018  On JAX, this fetches the state from `fit`.
        self._checked_at = self._now.step
        return self._copier.take(may_have_changed=self._now.step <= 2 * _SHORTEST_GAP)

    def _trouble_in(self, copy: Copy) -> str | None:
        broken = copy.not_finite - self._never_finite
        return f"'{min(broken)}' is no longer finite" if broken else None

    def _take_candidate(self) -> str | None:
        self._candidate = (copy := self._copy()), self._now
        self._gap = min(2 * self._gap, self.every)
        self._next_copy = self._now.step + self._gap
        return self._trouble_in(copy)

    def _go_back(self, trouble: str) -> None:
        assert self._good is not None
        (copy, then), step, model = self._good, self._now.step, self.model
        # A failure after real progress, with no rise in the loss, is probably a new bad batch. It
        # restarts the count of failures, so the learning rate is not lowered.
        is_new = self._has_new_copy and not self._watch.has_risen
        is_new |= step > self._last_failure + 10 * self.every
        self._failures, self._last_failure = 1 if is_new else self._failures + 1, step
        what = f"At batch {step:,} {trouble}."
        if not self._copier.restore(copy):
            self._stop(
                f"{what} The first batch built the model, so there is no earlier copy. "
                "Build it before `fit`."
            )
            return
        self._watch.go_back()
        self._now, self._candidate, self._has_new_copy = then._replace(step=step), None, False
        self._gap = min(_SHORTEST_GAP, self.every)
        self._next_copy, self._checked_at = step + self._gap, step
        if self._failures > self.tries:
            self._stop(
                f"{what} That is {self._failures} times in a row, so the fit stops with the model "
                f"as it was after batch {then.step:,}. Look for a NaN or an extreme value in the "
                "data, and for a root, a logarithm or a division that can meet 0."
            )
            return
        is_lowered = self._failures > 1 and self._lower_rates(model)
        lowered = f", at {self.factor:g} times the rate" if is_lowered else ""
        self._say(
            f"{what} Training goes on from the copy after batch {then.step:,}{lowered}, "
            f"which undoes {step - then.step:,} batches."
        )

    def _lower_rates(self, model: keras.Model) -> bool:
        has_lowered = False
        for optimizer in keras_internals.optimizers_of(model):
            # Keras' own optimizers refuse a number in place of a schedule.
            is_number = isinstance(keras_internals.rate_source(optimizer), keras.Variable)
            if is_number or isinstance(optimizer, Optimizer):
                optimizer.learning_rate = float(optimizer.learning_rate) * self.factor
                has_lowered = True
        return has_lowered

    def _stop(self, reason: str) -> None:
        self.stop_reason, self.model.stop_training = reason, True
        self._say(reason)

    def _say(self, sentence: str) -> None:
        self.events.append(sentence)
        if self.verbose:
            print(f"\nRecover: {sentence}")
