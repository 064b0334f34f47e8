"""Holds an optimizer's update rule, options and learning rate, and after `build` its `Stepper`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.rules.rule import Rule, Weight
from keras_optim.state.schedule import Scheduled, check_rate
from keras_optim.state.settings import Membership, Settings
from keras_optim.state.spec import WeightSpec
from keras_optim.state.state import (
    CLIPPING,
    AddVariable,
    OptimizerState,
    Parameter,
    as_array,
    dtype_for,
)
from keras_optim.step.stepper import Stepper
from keras_optim.step.tracer import Tracer

#: Options of every optimizer that decide which variables it creates.
_SHAPING = ("use_ema", "gradient_accumulation_steps", "state_dtype")
#: Dummy weights, for questions such as `slot_names` that are asked before `build`.
_MATRIX, _VECTOR = Weight((3, 2)), Weight((3,))


class Engine:
    """An optimizer's rule, options and state, in an object that Keras does not track.

    Args:
        make_rule: Gives the rule for the current options.
        shaping_options: Further options that can't change once the variables exist.
    """

    #: Keras' step count and learning rate. They are set after Keras' constructor has run.
    counter: Variable
    rate: Scheduled

    def __init__(
        self, make_rule: Callable[[], Rule], settings: Settings, shaping_options: Sequence[str]
    ) -> None:
        self._make_rule = make_rule
        self.settings = settings
        self.shaping_options = tuple(shaping_options)
        self.stepper: Stepper | None = None
        #: Whether one of Keras' wrappers holds the optimizer.
        self.is_wrapped = False
        # A watcher is a logger that wants the step's norms. If all processes must compile the same
        # program, all of them compute the norms, although only one logs.
        self._watchers = int(backend.is_in_lockstep())
        #: Whether a step was traced while no logger was attached, and so computes no norms.
        self.has_unwatched_trace = False

    @property
    def state(self) -> OptimizerState | None:
        return self.stepper.state if self.stepper else None

    def built_stepper(self) -> Stepper:
        if self.stepper is None:
            raise ValueError(
                "The optimizer has no state yet. Train, or call `optimizer.build(variables)`."
            )
        return self.stepper

    def rule(self) -> Rule:
        with self.settings.tracing():
            return self._make_rule()

    # Building

    def specs(self, kinds: Sequence[tuple[Weight, str, bool]]) -> list[WeightSpec]:
        """A `WeightSpec` for each triple of a weight, its dtype and `overwrite_with_gradient`."""
        rule, options = self.rule(), self.settings.values

        @functools.cache
        def spec_of(weight: Weight, dtype: str, is_overwritten: bool) -> WeightSpec:
            with self.settings.tracing():
                slots = {} if is_overwritten else rule.slots(weight)
            has_own_average = rule.averaged_weight is not None and not options["use_ema"]
            make = functools.partial(WeightSpec, weight, dtype, is_overwritten, slots)
            spec = make(options, has_own_average)
            if not spec.is_compact or len(slots) < 2:
                return spec
            exact = Tracer(rule, self.settings, [spec], dtype_for([spec])).subtracted_slots(spec)
            return make(options, has_own_average, exact) if exact else spec

        return [spec_of(*kind) for kind in kinds]

    def build(
        self,
        weights: list[Variable],
        specs: list[WeightSpec],
        memberships: list[Membership],
        add_variable: AddVariable,
    ) -> None:
        tracer = self._tracer(specs)
        needs = tracer.needs()  # A faulty rule fails here, before anything is created.
        members = zip(weights, specs, range(1, 1 + len(weights)), memberships, strict=True)
        parameters = [Parameter(*each) for each in members]
        state = OptimizerState(parameters, self.settings, needs, self.counter, add_variable)
        self.stepper = Stepper(tracer, state, self.rate, self._watchers > 0)

    def _tracer(self, specs: list[WeightSpec]) -> Tracer:
        rule = self.rule()
        if self.stepper and not self.stepper.tracer.rule.ignores_zeros:
            # The slots remain after `momentum` is set to 0, and all their rows need updating.
            rule = dataclasses.replace(rule, ignores_zeros=False)
        self.settings.baked.clear()
        return Tracer(rule, self.settings, specs, dtype_for(specs))

    def replan(self) -> None:
        """Trace the rule again, after a change that affects its graph. The variables are kept."""
        if state := self.state:
            tracer = self._tracer([parameter.spec for parameter in state.parameters])
            self.stepper = Stepper(tracer, state, self.rate, self._watchers > 0)

    def sample(self, is_matrix: bool = True) -> tuple[Tracer, WeightSpec]:
        """A tracer and a spec for a dummy weight, for inspecting the rule before `build`."""
        [spec] = self.specs([(_MATRIX if is_matrix else _VECTOR, "float32", False)])
        return Tracer(self.rule(), self.settings, [spec], "float32"), spec

    def add_watcher(self) -> None:
        """Attach a logger. While any is attached, steps also record gradient and update norms."""
        self._count_watchers(1)

    def remove_watcher(self) -> None:
        self._count_watchers(-1)

    def _count_watchers(self, change: int) -> None:
        self._watchers += change
        if self.stepper:
            self.stepper.set_measures(self._watchers > 0)

    # Options

    def option(self, name: str) -> Any:
        """The option's value. A schedule is evaluated, except while the rule is being traced."""
        settings = self.settings
        if settings.options[name].is_dynamic and settings.is_tracing:
            settings.baked.add(name)
        elif settings.options[name].is_dynamic:
            self.read_settings()
        if name not in settings.values:
            raise AttributeError(f"The option `{name}` has not been assigned yet.")
        value = settings.values[name]
        return value if settings.is_tracing or not callable(value) else self._now(Scheduled(value))

    def _now(self, schedule: Scheduled) -> Any:
        per_update = self.settings.values["gradient_accumulation_steps"] or 1
        return schedule.at(backend.read(self.counter) // per_update)

    def read_settings(self) -> None:
        if self.state and not self.settings.is_tracing:
            self.state.read_settings()

    def write_settings(self) -> None:
        if self.state:
            self.state.write_settings()

    def checked(self, name: str, value: Any) -> Any:
        """Validate a value for this option. For a schedule, validate its value at step 0."""
        option = self.settings.options[name]
        value = option.check(name, value)
        if callable(value):
            with backend.eagerly():
                first = float(Scheduled(value).at(np.int32(0)))
            option.check(name, first)
        return value

    def set_option(self, name: str, value: Any) -> None:
        settings, state, value = self.settings, self.state, self.checked(name, value)
        if name in CLIPPING and value:
            others = [other for other in CLIPPING if other != name and settings.values.get(other)]
            if others:
                raise ValueError(f"Only one of `{others[0]}` and `{name}` can be set.")
        if name == "loss_scale_factor" and value is None and name in settings.values:
            # Keras' wrappers set this to None on the inner optimizer. We have no other way to tell.
            self.is_wrapped = True
        if state is None:
            settings.values[name] = value
            return
        self.require_access(name)
        old, (needs_slots, needs_trace) = settings.values[name], self.cost_of({name: value})
        needs_trace |= callable(value) and value is not old
        if needs_slots or (needs_trace and state.is_traced):
            obstacle = (
                "it needs other slots than this optimizer was built with"
                if needs_slots
                else "the training step has been compiled without it"
            )
            raise ValueError(
                f"Can't change `{name}` from {old!r} to {value!r}: {obstacle}. "
                f"Create a new optimizer with `{name}={value!r}` instead."
            )
        settings.values[name] = value
        state.write_settings()
        if needs_trace:
            self.replan()

    def cost_of(self, changes: Mapping[str, Any]) -> tuple[bool, bool]:
        """Whether these option values would need new variables, and whether a new graph."""
        settings = self.settings
        old, structure, baked = dict(settings.values), settings.structure(), set(settings.baked)
        specs = {each.spec for each in self.state.parameters} if self.state else set()
        held = self._variables(list(specs), is_built=True)
        settings.values.update(changes)
        try:
            needed = self._variables(list(specs), is_built=False)
            settings.baked = baked
            return not needed <= held, settings.structure() != structure
        finally:
            settings.values.update(old)
            settings.baked = baked

    def _variables(self, specs: list[WeightSpec], is_built: bool) -> set[Any]:
        """A comparable description of the optimizer's variables.

        With `is_built`, it describes those that exist. Otherwise, those that the options need.
        """
        slots = {spec.weight: spec.slots for spec in specs if not spec.is_overwritten}
        if not (is_built and specs):
            rule = self.rule()
            with self.settings.tracing():
                slots = {weight: rule.slots(weight) for weight in slots or [_MATRIX]}
        values = self.settings.values
        skips = bool(values["skip_nonfinite"] or values["skip_spikes"])
        fixed = {repr((name, values[name])) for name in (*_SHAPING, *self.shaping_options)}
        own = {(w, name, x.shape, x.may_be_compact) for w in slots for name, x in slots[w].items()}
        return {*fixed, *own, skips}

    def require_access(self, name: str) -> None:
        """Raise if JAX's `fit` has taken the variables' values, so that a write would be lost."""
        if backend.is_lent(self.counter):
            raise RuntimeError(
                f"`{name}` can't be set while `fit` holds the optimizer's state. In a callback, "
                "reach the optimizer through `self.model.optimizer`, which fetches the state."
            )
        self.read_settings()

    # The rate

    def current_rate(self) -> Any:
        if self.rate.variable is not None:
            return self.rate.variable
        self.read_settings()
        return self._now(self.rate) * self.settings.rate_scale

    def set_rate(self, rate: Any) -> None:
        is_tensor = keras.ops.is_tensor(rate) or isinstance(rate, keras.Variable)
        rate = check_rate(float(rate) if is_tensor else rate)
        settings, variable = self.settings, self.rate.variable
        self.require_access("learning_rate")
        if callable(rate):
            if self.state and self.state.is_traced:
                raise ValueError(
                    "Can't set `learning_rate` to a schedule: the training step has been compiled "
                    "without it. Assign numbers from a callback, or create a new optimizer."
                )
            self.rate, settings.rate_scale = Scheduled(rate), 1.0
            self.replan()
        elif variable is not None:
            backend.assign(variable, np.asarray(rate, variable.dtype))
            settings.typed_rate = rate
        elif scheduled := float(self._now(self.rate)):
            settings.rate_scale = rate / scheduled
        elif rate:
            raise ValueError(
                f"Can't rescale the schedule to `learning_rate={rate}`: it gives 0 now."
            )
        self.write_settings()

    def rate_number(self) -> float | None:
        """The learning rate, or None under a schedule.

        If it is unchanged, this is the number that the user gave, without float32's rounding.
        """
        if self.rate.variable is None:
            return None
        stored, typed = as_array(self.rate.variable), self.settings.typed_rate
        return typed if stored == stored.dtype.type(typed) else float(stored)
