"""The base class: Keras' optimizer interface, on top of an `Engine`."""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_optim import checks
from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable, path_of
from keras_optim.core import arguments, keras_hooks, spelling
from keras_optim.core.engine import Engine
from keras_optim.core.grouping import Grouping
from keras_optim.core.loader import Loader
from keras_optim.rules import options
from keras_optim.rules.matrix import Matrix
from keras_optim.rules.operations import FLOATS, HALVES
from keras_optim.rules.rule import Formulas, Rule, Weight, overrides, rule_of
from keras_optim.state import adapters, owners, schedule
from keras_optim.state.groups import Group, Members
from keras_optim.state.settings import Settings
from keras_optim.state.spec import AVERAGE, WeightSpec, slot_key
from keras_optim.state.state import Parameter, as_array
from keras_optim.step import averaging, explanation
from keras_optim.step.stepper import Selection, Stepper

#: Attributes in which Keras' own optimizers list their slots.
_KERAS_SLOT_LISTS = (
    *("momentums", "_momentums", "_velocities", "_accumulators", "_accumulated_grads"),
    *("_m", "_r", "_z"),
)


class Optimizer(Formulas, keras.optimizers.Optimizer, metaclass=arguments.Declarative):
    """Base class. An algorithm declares its options, and defines `initial_slots` and `rule`.

    Args:
        learning_rate: A number, a Keras schedule, a function of the number of finished updates,
            or a function of no arguments. So may any option that can change during training.
        weight_decay_mode: `"decoupled"` shrinks the weight by `η·weight_decay`, as Keras does.
            `"l2"` adds `weight_decay·w` to the gradient, as `torch.optim` does.
        state_dtype: `"bfloat16"` or `"int8"` stores the slots in two bytes or in one.
        fused: False runs the rule weight by weight in the backend's plain operations.
        skip_nonfinite: True skips an update whose gradient has a NaN or an infinity.
        skip_spikes: Also skips one whose gradient's norm is this many times the recent ones'.
        **kwargs: Keras' `weight_decay`, `clipnorm`, `clipvalue`, `global_clipnorm`, `use_ema`,
            `ema_momentum`, `ema_overwrite_frequency`, `loss_scale_factor`,
            `gradient_accumulation_steps` and `name`.
    """

    default_learning_rate: ClassVar[float] = 0.001
    #: The options that may be passed by position, after the learning rate.
    positional: tuple[str, ...] = ()
    #: Further options that can't change once the variables exist.
    shaping_options: tuple[str, ...] = ()
    #: Options' defaults in checkpoint formats 1 and 2. Loading such a file restores the old value.
    former_defaults: Mapping[str, Any] = MappingProxyType({})

    weight_decay = options.number(default=None)
    weight_decay_mode = options.choice("decoupled", "l2")
    clipnorm = options.switch()
    global_clipnorm = options.switch()
    clipvalue = options.switch()
    use_ema = options.flag()
    ema_momentum = options.decay_rate(default=0.99, at_most=1.0)
    ema_overwrite_frequency = options.count()
    loss_scale_factor = options.switch(above=0.0)
    gradient_accumulation_steps = options.count(at_least=2)
    state_dtype = options.choice(None, "float32", "bfloat16", "int8")
    fused = options.flag(default=True)
    skip_nonfinite = options.flag()
    skip_spikes = options.switch(above=1.0)

    built: bool
    #: These three are internal to keras-optim, although other modules use them.
    engine: Engine
    grouping: Grouping
    loader: Loader

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        scale = keywords.pop("learning_rate_scale", 1.0)
        exclusions, groups = keywords.pop("weight_decay_exclusions", {}), keywords.pop("groups", ())
        values = arguments.bind(type(self), positional, keywords)
        self._set_up(self.declared_options(), values)
        settings = self.engine.settings
        settings.rate_scale = checks.real("learning_rate_scale", scale)
        settings.exclusions = Members(**exclusions)
        settings.groups = [Group(**group) for group in groups]

    @classmethod
    def declared_options(cls) -> dict[str, options.Option]:
        return options.declared_in(cls)

    @classmethod
    def first_argument(cls) -> tuple[str, Any]:
        """The name and the default of the constructor's first argument."""
        return "learning_rate", cls.default_learning_rate

    def _set_up(self, declared: dict[str, options.Option], values: dict[str, Any]) -> None:
        rate = schedule.check_rate(values.pop("learning_rate"))
        engine = Engine(self.make_rule, Settings(declared), self.shaping_options)
        grouping = Grouping(engine, self._var_key)
        loader = Loader(engine, grouping, self._identity, self.former_defaults)
        self.__dict__.update(engine=engine, grouping=grouping, loader=loader)
        with backend.scalar_scope():
            keras.optimizers.Optimizer.__init__(self, rate, name=values.pop("name"))
        engine.counter, engine.rate = self._iterations, schedule.Scheduled(self._learning_rate)
        engine.settings.typed_rate = 0.0 if callable(rate) else rate
        for name, value in values.items():
            engine.set_option(name, value)
        engine.is_wrapped = False

    def finish_construction(self) -> None:
        """Called once the constructors of all subclasses have returned."""
        settings = self.engine.settings
        if missing := [name for name in settings.options if name not in settings.values]:
            raise TypeError(
                f"{type(self).__name__} declares the option `{missing[0]}`, but gives it no value. "
                "Declare it with `default=...`, or assign it in `__init__`."
            )
        self.loader.note_construction()

    def make_rule(self) -> Rule:
        """Collect this class's formula methods in a `Rule`, which modifiers can wrap."""
        return rule_of(self, self.weight_decay_mode)

    # Options

    def option(self, name: str) -> Any:
        """The value of an option, which is what its attribute gives."""
        return self.engine.option(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in spelling.FOREIGN:
            raise AttributeError(spelling.unknown_argument(type(self).__name__, name, ()))
        if "engine" not in vars(self):
            raise RuntimeError(f"Call `super().__init__(...)` before assigning `{name}`.")
        engine = self.engine
        if name in engine.settings.options:
            engine.set_option(name, value)
            return
        super().__setattr__(name, value)
        is_plain = name[0] != "_" and name != "built" and not hasattr(type(self), name)
        if is_plain and engine.state and not (engine.state.is_traced or engine.settings.is_tracing):
            engine.replan()  # The rule may have read it.

    @property
    def learning_rate(self) -> Any:
        """The learning rate's variable, or under a schedule its value for the next update.

        Assigning a number under a schedule rescales the schedule from then on.
        """
        return self.engine.current_rate()

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self.engine.set_rate(learning_rate)
        self._learning_rate = self.engine.rate.source

    @property
    def skipped_updates(self) -> int:
        """How many updates `skip_nonfinite` and `skip_spikes` have skipped."""
        if waiting := self.loader.waiting:
            return int(waiting.saved.header["guard"].get("skipped_updates", 0))
        state = self.engine.state
        return int(as_array(state.guard["skipped_updates"])) if state and state.guard else 0

    # Groups

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Don't decay the weights in `var_list`, or those whose name matches `var_names`."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        self.grouping.exclude(var_list, var_names)

    def add_group(
        self,
        var_list: Sequence[Variable] | None = None,
        var_names: Sequence[str] | str | None = None,
        rate_multiplier: float = 1.0,
        *,
        name: str | None = None,
        **values: Any,
    ) -> None:
        """Give some weights their own rate and numeric options.

        If several groups match a weight, it belongs only to the one that was added last.

        Args:
            var_list: Weights.
            var_names: Regular expressions, which are searched for in each weight's path.
            rate_multiplier: The group's rate is the optimizer's times this.
            name: For messages and for MLflow. By default made from the patterns or the paths.
            **values: Numeric options, such as `weight_decay` or `beta_2`: numbers or schedules.
        """
        self.grouping.add([self.grouping.group(var_list, var_names, rate_multiplier, name, values)])

    def decay_by_layer(self, layers: Sequence[keras.Layer], factor: float) -> None:
        """Give the last layer the full rate, and each earlier one `factor` times the next one's.

        Each layer that has trainable weights becomes a group. Layers without any weights, such
        as dropout, are not counted. Weights of other layers keep the full rate.
        """
        self.grouping.add(self.grouping.by_layer(layers, factor))

    # State

    def build(self, variables: Sequence[Variable]) -> None:
        weights = list(variables)
        if self.built:
            self._check_variables_are_known(weights)
            return
        for weight in weights:
            _check_trainable(weight)
        keys = [self._var_key(weight) for weight in weights]
        if len(set(keys)) < len(keys):
            raise ValueError("The same weight was passed to the optimizer more than once.")
        with backend.eagerly():
            adapters.revive(weights)
            specs, memberships = self._specs(weights), self.grouping.memberships(weights)
            was_waiting = self.loader.waiting
            restore = self.loader.pair_waiting(list(zip(weights, specs, memberships, strict=True)))
            if was_waiting and not restore:
                # The options go back to the values that they were compiled with.
                specs = self._specs(weights)
            self.engine.build(weights, specs, memberships, self.add_variable)
            # Keras' wrappers and callbacks read these. Bypass `__setattr__`, which would wrap them.
            indices = {key: index for index, key in enumerate(keys)}
            self.__dict__.update(_trainable_variables=weights, _trainable_variables_indices=indices)
            if self.use_ema:
                averages = [each.variables[AVERAGE] for each in self._parameters_of(weights)]
                self.__dict__.update(_model_variables_moving_average=averages)
            self.built = True
            if restore:
                restore()

    def _unbuild(self) -> Callable[[], None]:
        """Delete the variables that `build` made. Returns a function that builds them again."""
        weights = list(self._trainable_variables)
        del self._variables[1 + (self.engine.rate.variable is not None) :]
        self.engine.stepper, self.built = None, False
        return lambda: self.build(weights)

    def describe_weights(self, weights: list[Variable]) -> list[Weight]:
        """Each weight's shape, matrix layout and kind of device, as the rule receives them."""
        pairs = zip(weights, self.matrices(weights), strict=True)
        return [Weight(tuple(w.shape), matrix, backend.is_on_accelerator(w)) for w, matrix in pairs]

    def matrices(self, weights: list[Variable]) -> Sequence[Matrix | None]:
        return [None] * len(weights)

    def _specs(self, weights: list[Variable]) -> list[WeightSpec]:
        dtypes = map(backend.dtype_of, weights)
        overwritten = (getattr(weight, "overwrite_with_gradient", False) for weight in weights)
        described = self.describe_weights(weights)
        return self.engine.specs(list(zip(described, dtypes, overwritten, strict=True)))

    def loaded_stepper(self) -> Stepper:
        """Internal: the stepper. If loaded state is waiting for `build`, this builds first."""
        if self.loader.waiting and (model := owners.model_compiled_with(self._iterations)):
            model.optimizer.build(model.trainable_variables)
        return self.engine.built_stepper()

    def _parameters_of(self, variables: Sequence[Variable]) -> list[Parameter]:
        parameters = self.engine.built_stepper().state.parameters
        self._check_variables_are_known(variables)
        return [parameters[self._get_variable_index(variable)] for variable in variables]

    @property
    def slot_names(self) -> tuple[str, ...]:
        """The slots that the weights have, or will have once the optimizer is built."""
        state = self.engine.state
        specs = [each.spec for each in state.parameters] if state else [self.engine.sample()[1]]
        return tuple({name: None for spec in specs for name in spec.slots})

    def slots(self, variable: Variable) -> dict[str, Any]:
        """The optimizer's state for one weight, such as Adam's moments, by name.

        Each slot is a variable. Under a compact `state_dtype`, it is a tensor of decoded values.
        """
        self.loaded_stepper()
        [parameter] = self._parameters_of([variable])
        spec = parameter.spec
        return {
            name: keras.ops.convert_to_tensor(parameter.read(slot_key(name)), spec.compute_dtype)
            if spec.is_compact and slot.may_be_compact
            else parameter.variables[slot_key(name)]
            for name, slot in spec.slots.items()
        }

    def explain(self) -> str:
        """Say for each set of weights whether a generated kernel updates it, and if not, why.

        It compiles and checks the kernels that the first step would.
        """
        if (
            not self.built
            and (model := owners.model_compiled_with(self._iterations))
            and model.built
        ):
            model.optimizer.build(model.trainable_variables)
        return explanation.of(self.engine.built_stepper())

    def set_weights(self, weights: Sequence[Any]) -> None:
        state, variables = self.engine.built_stepper().state, self.variables
        if len(weights) not in (len(variables), len(variables) - state.added_in_format_3):
            raise ValueError(f"Expected {len(variables)} arrays, but received {len(weights)}.")
        added = [np.zeros(each.shape, each.dtype) for each in variables[len(weights) :]]
        pairs = list(zip(variables, [*weights, *added], strict=True))
        for variable, weight in pairs:
            if tuple(variable.shape) != tuple(np.shape(weight)):
                raise ValueError(
                    f"'{variable.path}' has shape {tuple(variable.shape)}, but its array has "
                    f"shape {tuple(np.shape(weight))}."
                )
        for variable, weight in pairs:
            backend.assign(variable, weight.value if isinstance(weight, keras.Variable) else weight)
        state.may_hold_average = state.checksums is not None

    # Averages

    @property
    def has_average(self) -> bool:
        """Whether it keeps averaged weights, through `use_ema` or as part of its algorithm."""
        return bool(self.use_ema) or self.has_own_average()

    def has_own_average(self) -> bool:
        return overrides(self, "averaged_weight")

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Put the averaged weights into the model, and restore the training weights on exit.

        They are the moving average under `use_ema`, or else the algorithm's own average. Without
        either, or if the model holds them already, nothing changes.
        """
        has_swapped = self.swap_in_average()
        try:
            yield
        finally:
            if has_swapped:
                self.resume_training()

    def swap_in_average(self) -> bool:
        """Like entering `averaged_weights`, until `resume_training`. True if it swapped."""
        if not (self.has_average and (self.built or self.loader.waiting)):
            return False
        self.engine.require_access("averaged_weights")
        return averaging.put_in(self.loaded_stepper())

    def resume_training(self) -> None:
        """Restore the training weights. `fit` and `train_on_batch` do this automatically."""
        if self.built and self.has_average:
            averaging.take_out(self.engine.built_stepper())

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if self.built and self.use_ema:
            averaging.overwrite(self.engine.built_stepper(), self._parameters_of(var_list))
        elif self.built:
            self.swap_in_average()

    # The step

    @backend.entry_point
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Update `trainable_variables`, or those of `build`. `grads` may be sparse or None."""
        gradients, engine = list(grads), self.engine
        if not gradients:
            return
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not self.built:
                self.build(trainable_variables)
        stepper = engine.built_stepper()
        selection = self._select(stepper, gradients, trainable_variables)
        if backend.is_tracing(self._iterations):
            stepper.state.is_traced = True
            engine.has_unwatched_trace |= not stepper.measures
        elif stepper.state.may_hold_average:
            self.resume_training()
        backend.on_replicas(
            lambda summed: stepper.take(selection, summed),
            gradients,
            selection.weights,
            self._iterations,
            skip_overflow=engine.is_wrapped,
        )
        stepper.state.has_stepped = True

    def stateless_apply(
        self, optimizer_variables: list[Tensor], grads: list[Any], trainable_variables: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The next values of `trainable_variables` and `optimizer_variables`, given `grads`.

        As in Keras, but weights that were frozen after `build` may be left out.
        """
        weights = [weight for weight in self._trainable_variables if weight.trainable]
        if not len(trainable_variables) == len(weights) < len(self._trainable_variables):
            return super().stateless_apply(optimizer_variables, grads, trainable_variables)
        values = [*trainable_variables, *optimizer_variables]
        mapping = list(zip([*weights, *self.variables], values, strict=True))
        with keras.StatelessScope(mapping) as scope:
            self.apply(grads, weights)
        after = [scope.get_current_value(variable) for variable, _ in mapping]
        return after[: len(weights)], after[len(weights) :]

    def _select(
        self, stepper: Stepper, gradients: list[Any], weights: list[Variable] | None
    ) -> Selection:
        selection = stepper.everything
        if weights is not None and not (
            len(weights) == len(selection.weights)
            and all(map(operator.is_, weights, selection.weights))
        ):
            selection = stepper.select(self._parameters_of(weights))
        if len(gradients) != len(selection.weights):
            raise ValueError(
                f"Received {len(gradients)} gradients for {len(selection.weights)} weights."
            )
        pairs = zip(selection.weights, gradients, strict=True)
        if missing := [path_of(weight) for weight, gradient in pairs if gradient is None]:
            if len(missing) == len(gradients) and not self.gradient_accumulation_steps:
                raise ValueError("No gradients provided for any variable.")
            warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=3)
        return selection

    def scale_loss(self, loss: Tensor) -> Tensor:
        settings, stepper = self.engine.settings, self.engine.stepper
        if not settings.values["loss_scale_factor"]:
            return loss
        if stepper is None or not keras.ops.is_tensor(loss):
            return loss * self.loss_scale_factor
        finished = backend.read_for_host(self._iterations) // stepper.batches_per_update
        factor = stepper.tables.hyperparameters(finished)[
            settings.rows.index("loss_scale_factor.0"), :1
        ]
        arrays = backend.arrays_beside(loss)
        return loss * arrays.cast(arrays.from_host(factor)[0], backend.dtype_of(loss))

    # Saving

    @property
    def algorithm(self) -> str:
        """The class's name, with those of any modifiers before it."""
        return type(self).__name__

    def plain_arguments(self) -> dict[str, Any]:
        """The constructor arguments that a subclass keeps as attributes, and not as options."""
        names = inspect.signature(type(self).__init__).parameters
        return {
            name: getattr(self, name) for name in names if name in vars(self) and name != "name"
        }

    def _identity(self) -> dict[str, Any]:
        return {"algorithm": self.algorithm, "arguments": self.plain_arguments()}

    def get_config(self) -> dict[str, Any]:
        engine, settings = self.engine, self.engine.settings
        engine.read_settings()
        rate = engine.rate.source if engine.rate.variable is None else engine.rate_number()
        values = {"name": self.name, "learning_rate": rate, **settings.values}
        config = {name: schedule.serialized(each) for name, each in values.items()}
        if settings.rate_scale != 1:
            config["learning_rate_scale"] = settings.rate_scale
        if any(settings.exclusions.config().values()):
            config["weight_decay_exclusions"] = settings.exclusions.config()
        if settings.groups:
            config["groups"] = [group.config() for group in settings.groups]
        return config | self.plain_arguments()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        def loaded(values: dict[str, Any], names: Any) -> dict[str, Any]:
            own = {
                k: schedule.deserialized(values[k], custom_objects) for k in names if k in values
            }
            return values | own

        config = loaded(config, ["learning_rate", *options.declared_in(cls)])
        if "groups" in config:
            config["groups"] = [
                x | {"options": loaded(x["options"], x["options"])} for x in config["groups"]
            ]
        optimizer = cls(**config)
        optimizer.loader.is_copy = True
        return optimizer

    def save_own_variables(self, store: Any) -> None:
        if getattr(store, "archive", None):  # Only a `.keras` file holds the config.
            engine = self.engine
            sources = [engine.rate.source, *(each.source for each in engine.settings.schedules())]
            for function in (x for each in sources for x in schedule.unsavable_functions(each)):
                warnings.warn(
                    f"The schedule `{getattr(function, '__name__', function)}` is a plain "
                    "function, so `load_model` will refuse this file. Decorate a named one with "
                    "`keras.saving.register_keras_serializable()`, or use a schedule class. "
                    "`load_weights` takes the file either way.",
                    stacklevel=2,
                )
        self.loader.save(store)

    def load_own_variables(self, store: Any) -> None:
        adapters.revive(self._trainable_variables)
        self.loader.load(store, self._unbuild)

    def _lookup_dependency(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Refuse Keras' slots. `tf.train.Checkpoint` calls this for each attribute it restores."""
        if name in _KERAS_SLOT_LISTS and name not in vars(self):
            raise ValueError(
                "This `tf.train.Checkpoint` holds one of Keras' own optimizers. Restore it into "
                "that one and use `keras_optim.from_keras`, or restore the model alone."
            )
        return super()._lookup_dependency(name, *arguments, **keywords)


def _check_trainable(weight: Variable) -> None:
    backend.check_weight(weight)
    if (dtype := backend.dtype_of(weight)) not in (*HALVES, *FLOATS):
        raise ValueError(
            f"Weight '{path_of(weight)}' has dtype {dtype}, but only "
            f"{', '.join((*HALVES, *FLOATS))} can be trained. "
            "Store a complex weight as its real and imaginary parts."
        )


keras_hooks.install(Optimizer)
