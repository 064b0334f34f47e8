"""Saves an optimizer's state, and loads it if the checks in decision.py allow."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.core import decision
from keras_optim.core.engine import Engine
from keras_optim.core.grouping import Grouping
from keras_optim.state import checkpoint
from keras_optim.state.checkpoint import Checkpoint, CheckpointError
from keras_optim.state.schedule import Scheduled
from keras_optim.state.settings import Membership
from keras_optim.state.spec import WeightSpec
from keras_optim.state.state import as_array, set_counter
from keras_optim.step import averaging

_HOW_TO_KEEP_STATE = (
    "To keep the state, compile the optimizer as the saved one was, and assign any new values "
    "after loading"
)
_FROM_KERAS = "To keep the state, load it into Keras' optimizer and use `keras_optim.from_keras`"


class Accepted(NamedTuple):
    """A checkpoint whose options fit, and which has yet to be matched to the weights."""

    saved: Checkpoint
    resumption: decision.Resumption
    #: The optimizer's path within the model's file. Empty if it was loaded alone.
    path: str
    #: The option values from before loading, to put back if the state is refused later.
    replaced: dict[str, Any]


class Loader:
    """Saves and loads one optimizer's state.

    `identity` returns the algorithm's name, and any constructor arguments that are not options.
    """

    #: The rate and the numeric options as constructed. They decide whether state resumes.
    constructed: dict[str, Any]

    def __init__(
        self,
        engine: Engine,
        grouping: Grouping,
        identity: Callable[[], dict[str, Any]],
        former_defaults: Mapping[str, Any],
    ) -> None:
        self._engine, self._grouping, self._identity = engine, grouping, identity
        self.former_defaults = former_defaults
        self.is_copy = False
        #: An optimizer has weights only once it is built. Until then, loaded state waits here.
        self.waiting: Accepted | None = None

    def note_construction(self) -> None:
        engine, settings = self._engine, self._engine.settings
        dynamic = {k: settings.values[k] for k, each in settings.options.items() if each.is_dynamic}
        rate = None if engine.rate.variable is None else settings.typed_rate
        self.constructed = {"learning_rate": rate, **dynamic}

    def describe(self) -> dict[str, Any]:
        engine, settings = self._engine, self._engine.settings
        engine.read_settings()
        description = self._identity() | {
            "constructed": self.constructed,
            "options": settings.values,
            "learning_rate": engine.rate_number(),
            "rate_scale": settings.rate_scale,
            "schedule": engine.rate.describe(),
            "groups": [[x.patterns, x.rate_multiplier, x.options] for x in settings.groups],
        }

        def as_text(value: Any) -> Any:
            is_option = any(value is each.source for each in settings.schedules())
            is_option |= any(value is each for each in self.constructed.values())
            return {"schedule": Scheduled(value).describe()} if is_option else type(value).__name__

        return dict(json.loads(json.dumps(description, default=as_text)))

    def save(self, store: Any) -> None:
        if self.waiting:
            self.waiting.saved.save(store, self.describe())
        elif state := self._engine.state:
            checkpoint.save(store, self.describe(), state)

    @property
    def _has_stepped(self) -> bool:
        return self._engine.state is not None and self._engine.state.has_stepped

    def load(self, store: Any, unbuild: Callable[[], Callable[[], None]]) -> None:
        """Load the state in `store`, or warn or raise if it does not fit.

        `unbuild` deletes the optimizer's variables, and returns a function that builds them again.
        """
        engine, keys = self._engine, set(store.keys())
        path = getattr(store, "_h5_entry_path", None) or ""
        if "header" not in keys:
            # Keras saves a step count and a rate even for an optimizer that was never built.
            if not keys <= {"0", "1"} or (keys and np.asarray(store["0"]).any()):
                self._refuse("it comes from one of Keras' own optimizers", _FROM_KERAS)
            if engine.stepper and _are_weights_loaded(path):
                averaging.restart(engine.stepper, engine.stepper.state.parameters)
            return
        saved, own = Checkpoint(store), self.describe()
        facts = (self.is_copy, self._has_stepped, bool(as_array(engine.counter)))
        receiver = decision.Receiver(own, engine.settings.options, self.former_defaults, *facts)
        outcome = decision.decide(saved.header, saved.version, receiver)
        if isinstance(outcome, decision.Refusal):
            self._refuse(outcome.reason)
            return
        before = decision.numbers_of(own, outcome.values) | {
            k: v for k, v in engine.settings.values.items() if k in outcome.values
        }
        accepted = Accepted(saved, outcome, path, before)
        # An old file may restore an old default that changes the slots' shapes, as SOAP's does.
        reshapes = engine.state and outcome.values.keys() & self.former_defaults.keys()
        # Rebuilding discards the current state, so first check that the file is for these weights.
        if reshapes and self._has_stepped:
            shapes = [list(each.weight.shape) for each in engine.built_stepper().state.parameters]
            if shapes != [list(each["shape"]) for each in saved.header["weights"]]:
                self._refuse("it is for other weights")
        build_again = unbuild() if reshapes else None
        if state := engine.state:
            weights = [(each.weight, each.spec, each.membership) for each in state.parameters]
            if (indices := self._pair(accepted, weights)) is None:
                return
        if outcome.warning:
            _warn(outcome.warning)
        if outcome.is_own and saved.version > 1:
            recorded = saved.header["constructed"]
            self.constructed |= {k: v for k, v in recorded.items() if not isinstance(v, dict)}
        self._set_values(outcome.values)
        if state:
            self.restore(accepted, indices or [])
        else:
            self.waiting = accepted
            set_counter(engine.counter, saved.header["batches"])
        if build_again:
            build_again()

    def pair_waiting(
        self, weights: list[tuple[Variable, WeightSpec, Membership]]
    ) -> Callable[[], None] | None:
        """Match state that was loaded before `build` to the weights.

        If it fits, returns a function that copies it into the variables once they exist.
        """
        accepted = self.waiting
        if accepted is None or (indices := self._pair(accepted, weights)) is None:
            return None
        return lambda: self.restore(accepted, indices)

    def _pair(
        self, accepted: Accepted, weights: list[tuple[Variable, WeightSpec, Membership]]
    ) -> list[int | None] | None:
        is_own, are_loaded = accepted.resumption.is_own, _are_weights_loaded(accepted.path)
        pairs = decision.pair(accepted.saved, weights, are_loaded, self._has_stepped, is_own)
        # `load_model` must succeed even if some weights have no saved state, or the reverse.
        if pairs.objections and not (is_own and accepted.path):
            self._refuse(pairs.objections[0])
            return None
        for misfit in pairs.misfits:
            _warn(f"One weight's saved state does not fit, so it starts afresh: {misfit}.")
        return pairs.indices

    def restore(self, accepted: Accepted, indices: list[int | None]) -> None:
        saved, is_own, state = (
            accepted.saved,
            accepted.resumption.is_own,
            self._engine.built_stepper().state,
        )
        saved.restore(state, indices)
        self.waiting = None
        if not (is_own or saved.version == 1):
            return
        # Layer names can differ between processes, so groups and exclusions come from the file.
        for parameter, index in zip(state.parameters, indices, strict=True):
            if index is not None:
                group, decays = saved.membership(index)
                parameter.membership = Membership(
                    group if is_own else parameter.membership.group, decays
                )
        self._grouping.relist()

    def _set_values(self, values: dict[str, Any]) -> None:
        engine, settings = self._engine, self._engine.settings
        settings.values.update({k: v for k, v in values.items() if k in settings.options})
        settings.rate_scale = values.get("rate_scale", settings.rate_scale)
        if (variable := engine.rate.variable) is not None and values.get(
            "learning_rate"
        ) is not None:
            settings.typed_rate = values["learning_rate"]
            backend.assign(variable, np.asarray(settings.typed_rate, variable.dtype))
        engine.write_settings()
        if settings.baked & values.keys() or any(map(callable, values.values())):
            engine.replan()

    def _refuse(self, reason: str, advice: str = _HOW_TO_KEEP_STATE) -> None:
        """Reject the saved state. Warn and reset the optimizer, or raise if it has taken steps."""
        if self._has_stepped:
            raise CheckpointError(f"{reason}, and this optimizer has already stepped")
        _warn(
            f"The model's weights are loaded, and the optimizer starts afresh as compiled, because "
            f"the saved state does not fit it: {reason}. {advice}."
        )
        engine = self._engine
        # It has taken no step, so a count above zero means that an earlier file was loaded.
        was_written = bool(as_array(engine.counter))
        if accepted := self.waiting:
            taken = accepted.resumption.values
            now = decision.numbers_of(self.describe(), taken)
            self._set_values({k: v for k, v in accepted.replaced.items() if now[k] == taken.get(k)})
        elif was_written:
            self._set_values(self.constructed | {"rate_scale": 1.0})
        self.waiting = None
        if engine.state and was_written:
            engine.state.restart()
        set_counter(engine.counter, 0)


def _are_weights_loaded(path: str) -> bool:
    """Whether Keras has loaded the model's weights by the time it loads this optimizer."""
    return "optimizer" in path.split("/")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
