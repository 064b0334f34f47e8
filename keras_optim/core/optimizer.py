"""The base class: Keras' optimizer interface, on top of the shared step."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Kernel, Scalars, Tensor, Variable
from keras_optim.core import averaging, checkpoint, step
from keras_optim.core.exclusions import short_path
from keras_optim.core.recipe import LOW_PRECISION
from keras_optim.core.rule import Slots, Step, Update
from keras_optim.core.state import Parameter, Selection, State, check_trainable, filled, path_of
from keras_optim.core.tunable import Tunable

_MATHS = ("rule", "rescale", "moments", "change", "denominator")


class Optimizer(Tunable):
    """Base class. An algorithm declares its options and defines `initial_slots` and `rule`.

    Args:
        learning_rate: A number, a Keras schedule, a function of the number of finished updates,
            or a function of no arguments.
        weight_decay_mode: `"decoupled"` shrinks the weight by `η·weight_decay`, as Keras does.
            `"l2"` adds `weight_decay·w` to the gradient, as `torch.optim` does.
        fused: False runs the plain rule, weight by weight, instead of the backend's kernels.
        **kwargs: Keras' `weight_decay`, `clipnorm`, `clipvalue`, `global_clipnorm`, `use_ema`,
            `ema_momentum`, `ema_overwrite_frequency`, `loss_scale_factor`,
            `gradient_accumulation_steps` and `name`.
    """

    #: False if `rule` or `rescale` looks at a weight as a whole.
    elementwise: ClassVar[bool] = True
    #: Whether rows that a sparse gradient leaves out are skipped. Some algorithms offer it.
    lazy: Any = False

    # What an algorithm defines

    def initial_slots(self) -> dict[str, float]:
        """The name and starting value of each tensor kept for every weight."""
        return {}

    def initial_scalars(self) -> dict[str, float]:
        """The name and starting value of each scalar kept from one update to the next."""
        return {}

    def carry(self, step: Step) -> Scalars:
        """The values of those scalars for this update, given the last update's."""
        return {}

    def prepare(self, step: Step) -> Scalars:
        """Further scalars for `rule`, computed once an update instead of once a weight."""
        return {}

    def rule(self, gradient: Tensor, slots: Slots, step: Step) -> Update:
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    def rescale(self, change: Tensor, weight: Tensor, step: Step) -> Tensor:
        """Adapt the rule's change to the weight that it is about to be added to."""
        return change

    def kernel(self, step: Step) -> Kernel | None:
        """The fused kernel that computes the same as `rule`."""
        return None

    def ignores_zeros(self) -> bool:
        """Whether a zero gradient leaves weight and slots as they are."""
        return False

    # State

    def build(self, variables: Sequence[Variable]) -> None:
        weights = list(variables)
        if self.built:
            self._check_variables_are_known(weights)
            return
        check_trainable(weights)
        keys = [self._var_key(weight) for weight in weights]
        if len(set(keys)) < len(keys):
            raise ValueError("The same weight was passed to the optimizer more than once.")
        saved = self._pending.match(self, weights) if self._pending else None
        decays = [not self._exclusions.covers(*pair) for pair in zip(weights, keys, strict=True)]
        with backend.eagerly():
            state = State(self, weights, decays)
            if self._rate.variable is not None and self._rate.variable.dtype != state.dtype:
                number = self._rate.number()
                with backend.scalar_scope():
                    variable = self.add_variable(
                        (), filled(number), state.dtype, "only_first_replica", name="learning_rate"
                    )
                self._replace_rate(variable, number)
            self._state = state
            self._exclusions.paths = [
                short_path(path_of(weight))
                for weight, key in zip(weights, keys, strict=True)
                if self._exclusions.singles_out(weight, key)
            ]
            # Keras' wrappers and callbacks read these. Set directly, they stay plain containers.
            self.__dict__.update(
                _trainable_variables=weights,
                _trainable_variables_indices={key: index for index, key in enumerate(keys)},
            )
            if self.use_ema:
                averages = [parameter.average["weight"] for parameter in state.parameters]
                self.__dict__.update(_model_variables_moving_average=averages)
                averaging.start_from_weights(state.parameters)
            self.built = True
            if self._pending and saved is not None:
                self._pending.restore_state(self, saved)
                self._pending = None

    def _parameters_of(self, variables: Sequence[Variable]) -> list[Parameter]:
        parameters = self._built_state().parameters
        self._check_variables_are_known(variables)
        return [parameters[self._get_variable_index(variable)] for variable in variables]

    @property
    def slot_names(self) -> tuple[str, ...]:
        """The slots that each weight has, or will have once the optimizer is built."""
        return self._state.slot_names if self._state else tuple(self.initial_slots())

    def slots(self, variable: Variable) -> dict[str, Variable]:
        """The variables that the rule keeps for one weight, by name."""
        return dict(self._parameters_of([variable])[0].slots)

    def set_weights(self, weights: Sequence[Any]) -> None:
        state, variables = self._built_state(), self.variables
        if len(weights) != len(variables):
            raise ValueError(f"Expected {len(variables)} arrays, but received {len(weights)}.")
        for variable, weight in zip(variables, weights, strict=True):
            if tuple(variable.shape) != tuple(np.shape(weight)):
                raise ValueError(
                    f"'{variable.path}' has shape {tuple(variable.shape)}, but its array has "
                    f"shape {tuple(np.shape(weight))}."
                )
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(backend.copy(keras.ops.convert_to_tensor(weight, variable.dtype)))
        self._store(self._settings.changed_in(state.hyperparameters))

    def save_own_variables(self, store: Any) -> None:
        checkpoint.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        checkpoint.load(self, store)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if self.use_ema and self.built and int(keras.ops.convert_to_numpy(self.iterations)):
            averaging.overwrite_weights(self._parameters_of(var_list))

    # The step

    @backend.entry_point
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Update the weights from their gradients, which may be sparse or None."""
        gradients = list(grads)
        if not gradients:
            return
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not self.built:
                self.build(trainable_variables)
        state = self._built_state()
        selection, gradients = self._select(state, gradients, trainable_variables)
        if backend.is_tracing(self._iterations):
            state.is_traced = True
        backend.on_replicas(
            lambda summed: step.take(self, state, selection, summed),
            gradients,
            selection.weights,
            self._iterations,
            skip_overflow=self._is_wrapped,
        )

    def stateless_apply(
        self, optimizer_variables: list[Tensor], grads: list[Any], trainable_variables: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """As in Keras, but weights that were frozen after `build` may be left out."""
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
        self, state: State, gradients: list[Any], weights: list[Variable] | None
    ) -> tuple[Selection, list[Any]]:
        """Pair the gradients with parameters, leaving out those that are None."""
        selection = state.everything
        if weights is not None and not (
            len(weights) == len(selection.weights)
            and all(map(operator.is_, weights, selection.weights))
        ):
            selection = state.select(self._parameters_of(weights))
        if len(gradients) != len(selection.weights):
            raise ValueError(
                f"Received {len(gradients)} gradients for {len(selection.weights)} weights."
            )
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if len(present) == len(gradients):
            return selection, gradients
        if not present and not self.gradient_accumulation_steps:
            raise ValueError("No gradients provided for any variable.")
        missing = [
            path_of(w) for w, g in zip(selection.weights, gradients, strict=True) if g is None
        ]
        warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=3)
        parameters = [selection.parameters[index] for index in present]
        return state.select(parameters), [gradients[index] for index in present]

    def scale_loss(self, loss: Tensor) -> Tensor:
        if not self.loss_scale_factor:
            return loss
        if self._state is None:
            return loss * self.loss_scale_factor
        factor = self._settings.for_step(self._state.hyperparameters)["loss_scale_factor"]
        return loss * backend.cast(factor, backend.dtype_of(loss))

    def _may_use_kernel(self, dtype: str) -> bool:
        """False if a subclass changed the maths, or a kernel's rounding of a `β` would show."""
        owner = next(base for base in type(self).__mro__ if "kernel" in vars(base))
        if dtype in LOW_PRECISION or any(
            getattr(type(self), name, None) is not getattr(owner, name, None) for name in _MATHS
        ):
            return False
        return dtype == "float64" or self.suits_float32_kernel()

    def suits_float32_kernel(self) -> bool:
        """Whether the kernel, which holds its coefficients in float32, is exact enough now."""
        return True
