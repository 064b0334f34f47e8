"""The base class: Keras' optimizer interface, on top of the shared step."""

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable, path_of
from keras_optim.optimizers.averaged import Averaged
from keras_optim.rules.matrix import Matrix
from keras_optim.rules.operations import HALVES
from keras_optim.rules.rule import Weight
from keras_optim.state.form import AVERAGE, Form, slot_key
from keras_optim.state.state import State
from keras_optim.step import explanation
from keras_optim.step.recipe import Recipe
from keras_optim.step.stepper import Selection, Stepper

_TRAINABLE_DTYPES = (*HALVES, "float32", "float64")
#: Stands in for a model's weights where a question comes before `build`.
_SAMPLE = Weight((3, 2))


class Optimizer(Averaged):
    """Base class. An algorithm declares its options, and defines `initial_slots` and `rule`.

    Args:
        learning_rate: A number, a Keras schedule, a function of the number of finished updates,
            or a function of no arguments.
        weight_decay_mode: `"decoupled"` shrinks the weight by `η·weight_decay`, as Keras does.
            `"l2"` adds `weight_decay·w` to the gradient, as `torch.optim` does.
        state_dtype: `"bfloat16"` or `"int8"` stores the slots in two bytes or in one.
        fused: False runs the rule weight by weight in the backend's plain operations.
        **kwargs: Keras' `weight_decay`, `clipnorm`, `clipvalue`, `global_clipnorm`, `use_ema`,
            `ema_momentum`, `ema_overwrite_frequency`, `loss_scale_factor`,
            `gradient_accumulation_steps` and `name`.
    """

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
            forms, memberships = self._forms(weights), self._memberships(weights)
            loading, indices = self._pending, None
            if loading and (indices := self._pair(loading, weights, forms, memberships)) is None:
                forms = self._forms(weights)  # The options are those compiled again.
            recipe = self._trace(forms)
            needs = recipe.needs(forms)  # A faulty rule fails here, before anything is created.
            state = State(
                weights,
                forms,
                memberships,
                self._settings,
                needs,
                self._iterations,
                self.add_variable,
            )
            # Keras' wrappers and callbacks read these. Set directly, they stay plain containers.
            self.__dict__.update(
                stepper=Stepper(recipe, state, self._rate),
                _pending=None,
                _trainable_variables=weights,
                _trainable_variables_indices={key: index for index, key in enumerate(keys)},
            )
            if self.use_ema:
                averages = [parameter.variables[AVERAGE] for parameter in state.parameters]
                self.__dict__.update(_model_variables_moving_average=averages)
            self.built = True
            if loading and indices is not None:
                self._restore(loading, indices)

    def matrices(self, weights: list[Variable]) -> Sequence[Matrix | None]:
        """How the rule sees each of these weights."""
        return [None] * len(weights)

    def _form(self, weight: Weight, dtype: str, is_overwritten: bool) -> Form:
        slots = {} if is_overwritten else self.slots_for(weight)
        return Form(weight, dtype, is_overwritten, slots, self._settings.values)

    def _forms(self, weights: list[Variable]) -> list[Form]:
        form = functools.cache(self._form)
        return [
            form(
                Weight(tuple(weight.shape), matrix, backend.is_on_accelerator(weight)),
                backend.dtype_of(weight),
                getattr(weight, "overwrite_with_gradient", False),
            )
            for weight, matrix in zip(weights, self.matrices(weights), strict=True)
        ]

    def _variable_layouts(self, is_built: bool) -> set[Any]:
        """The variables that the weights have, or that the current options call for."""
        forms = {each.form for each in self._state.parameters} if self._state else ()
        if not (is_built and forms):
            kinds = [(each.weight, each.dtype, each.is_overwritten) for each in forms]
            forms = {self._form(*kind) for kind in kinds or [(_SAMPLE, "float32", False)]}
        fixed = ("use_ema", "gradient_accumulation_steps", "state_dtype", *self._shaping_options)
        return {(form.weight, node) for form in forms for node in form.variables.values()} | {
            repr(self._settings.values[name]) for name in fixed
        }

    #: Further options that can't change once the variables exist.
    _shaping_options: tuple[str, ...] = ()

    def sample_recipe(self) -> tuple[Recipe, Form]:
        """The rule traced for a made-up weight, for the rest of this package."""
        form, baked = self._form(_SAMPLE, "float32", False), set(self._settings.baked)
        recipe = self._trace([form])
        self._settings.baked |= baked
        return recipe, form

    @property
    def slot_names(self) -> tuple[str, ...]:
        """The slots that the weights have, or will have once the optimizer is built."""
        if not self._state:
            return tuple(self.slots_for(_SAMPLE))
        return tuple({name: None for each in self._state.parameters for name in each.form.slots})

    def slots(self, variable: Variable) -> dict[str, Any]:
        """What the rule keeps for one weight, by name.

        Each is its variable, or under a compact `state_dtype` a tensor with its values.
        """
        [parameter] = self._parameters_of([variable])
        form = parameter.form
        return {
            name: keras.ops.convert_to_tensor(parameter.read(slot_key(name)), form.compute_dtype)
            if form.is_compact and slot.may_be_compact
            else parameter.variables[slot_key(name)]
            for name, slot in form.slots.items()
        }

    def explain(self) -> str:
        """Which way each set of weights is updated, and why, if that is not the fastest way.

        It compiles and checks the kernels that the first step would.
        """
        return explanation.of(self._built_stepper())

    def set_weights(self, weights: Sequence[Any]) -> None:
        self._built_stepper()
        variables = self.variables
        if len(weights) != len(variables):
            raise ValueError(f"Expected {len(variables)} arrays, but received {len(weights)}.")
        for variable, weight in zip(variables, weights, strict=True):
            if tuple(variable.shape) != tuple(np.shape(weight)):
                raise ValueError(
                    f"'{variable.path}' has shape {tuple(variable.shape)}, but its array has "
                    f"shape {tuple(np.shape(weight))}."
                )
        for variable, weight in zip(variables, weights, strict=True):
            backend.assign(variable, weight.value if isinstance(weight, keras.Variable) else weight)

    def _lookup_dependency(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """`tf.train.Checkpoint` asks this about each attribute that it has saved."""
        if name in _KERAS_SLOT_LISTS and name not in vars(self):
            raise ValueError(
                "This `tf.train.Checkpoint` holds one of Keras' own optimizers. Restore it into "
                "that one and use `keras_optim.from_keras`, or restore the model alone."
            )
        return super()._lookup_dependency(name, *arguments, **keywords)

    # The step

    @backend.entry_point
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Update `trainable_variables`, or those of `build`. `grads` may be sparse or None."""
        gradients = list(grads)
        if not gradients:
            return
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not self.built:
                self.build(trainable_variables)
        stepper = self._built_stepper()
        selection = self._select(stepper, gradients, trainable_variables)
        if backend.is_tracing(self._iterations):
            stepper.state.is_traced = True
        elif stepper.state.set_aside:
            self.resume_training()
        backend.on_replicas(
            lambda summed: stepper.take(selection, summed),
            gradients,
            selection.weights,
            self._iterations,
            skip_overflow=self._is_wrapped,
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
        if not self._settings.values["loss_scale_factor"]:
            return loss
        if self.stepper is None or not keras.ops.is_tensor(loss):
            return loss * self.loss_scale_factor
        line = self._settings.lines.index("loss_scale_factor.0")
        factor = self.stepper.tables.hyperparameters()[line, :1]
        arrays = backend.arrays_beside(loss)
        return loss * arrays.cast(arrays.from_host(factor)[0], backend.dtype_of(loss))


#: Attributes in which Keras' own optimizers list their slots.
_KERAS_SLOT_LISTS = (
    *("momentums", "_momentums", "_velocities", "_accumulators", "_accumulated_grads"),
    *("_m", "_r", "_z"),
)


def _check_trainable(weight: Variable) -> None:
    backend.check_weight(weight)
    if (dtype := backend.dtype_of(weight)) not in _TRAINABLE_DTYPES:
        raise ValueError(
            f"Weight '{path_of(weight)}' has dtype {dtype}, but only "
            f"{', '.join(_TRAINABLE_DTYPES)} can be trained. "
            "Store a complex weight as its real and imaginary parts."
        )
