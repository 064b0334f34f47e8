"""An optimizer's arguments: checking them, changing them in mid-training, and its config."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import keras
import numpy as np

from keras_optim.backends.active import backend
from keras_optim.backends.base import Variable
from keras_optim.core import options, rate, spelling
from keras_optim.core.exclusions import Exclusions, short_path
from keras_optim.core.settings import Settings, declared_options
from keras_optim.core.state import State, path_of

if TYPE_CHECKING:
    from keras_optim.core.checkpoint import Checkpoint

_CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")


class Tunable(keras.optimizers.Optimizer):
    """The half of `Optimizer` that deals with options, the rate and exclusions from decay."""

    built: bool
    _learning_rate: Any
    _settings: Settings
    _state: State | None

    weight_decay = options.number(optional=True)
    weight_decay_mode = options.choice("decoupled", "l2")
    clipnorm = options.switch()
    global_clipnorm = options.switch()
    clipvalue = options.switch()
    use_ema = options.flag()
    ema_momentum = options.decay_rate(at_most=1.0)
    ema_overwrite_frequency = options.count()
    loss_scale_factor = options.switch(above=0.0)
    gradient_accumulation_steps = options.count(at_least=2)
    fused = options.flag()

    def __init__(
        self,
        learning_rate: Any,
        *,
        weight_decay_mode: str = "decoupled",
        fused: bool = True,
        **kwargs: Any,
    ) -> None:
        settings = Settings(declared_options(type(self)))
        known = ["learning_rate", "name", *settings.options]
        for name, value in kwargs.items():
            if name not in known:
                raise ValueError(spelling.unknown_argument(type(self).__name__, name, known))
            if name in settings.options:
                kwargs[name] = settings.options[name].check(name, value)
        learning_rate = rate.check(learning_rate)
        self.__dict__.update(_settings=settings, _state=None, _is_wrapped=False)
        with backend.scalar_scope():
            super().__init__(learning_rate, **kwargs)
        self._rate = rate.Rate(
            self._learning_rate, None if callable(learning_rate) else learning_rate
        )
        self._exclusions = Exclusions()
        self._pending: Checkpoint | None = None
        self.weight_decay_mode = weight_decay_mode
        self.fused = fused

    def __setattr__(self, name: str, value: Any) -> None:
        if name in spelling.FOREIGN:
            raise AttributeError(spelling.unknown_argument(type(self).__name__, name, ()))
        if name in self._settings.options:
            self._set_option(name, self._settings.options[name].check(name, value))
        else:
            super().__setattr__(name, value)

    def _set_option(self, name: str, value: Any) -> None:
        settings, state = self._settings, self._state
        if name in _CLIPPING and value:
            others = [other for other in _CLIPPING if other != name and settings.values.get(other)]
            if others:
                raise ValueError(f"Only one of `{others[0]}` and `{name}` can be set.")
        if name == "loss_scale_factor" and value is None and name in settings.values:
            # This is the only sign that `LossScaleOptimizer` gives of having wrapped us.
            self._is_wrapped = True
        if state is None:
            self._store({name: value})
            return

        self._require_access(name)
        self._store(settings.changed_in(state.hyperparameters))
        old, structure = settings.values[name], settings.structure()
        self._store({name: value})
        restructured = structure != settings.structure()
        reshapes = name in ("use_ema", "gradient_accumulation_steps") and restructured
        if reshapes or not self.initial_slots().keys() <= set(state.slot_names):
            obstacle = "it needs other slots than this optimizer was built with"
        elif restructured and state.is_traced:
            obstacle = "the training step has been compiled without it"
        else:
            self._write_hyperparameters()
            if restructured:
                state.plan(self)
            return
        self._store({name: old})
        raise ValueError(
            f"Can't change `{name}` from {old!r} to {value!r}: {obstacle}. "
            f"Create a {type(self).__name__} with `{name}={value!r}` instead."
        )

    def _store(self, values: dict[str, Any]) -> None:
        self._settings.values.update(values)
        self.__dict__.update(values)

    def _write_hyperparameters(self) -> None:
        state = self._built_state()
        state.hyperparameters.assign(np.asarray(self._settings.encode(), state.dtype))

    def _require_access(self, name: str) -> None:
        if backend.is_lent(self._iterations):
            raise RuntimeError(
                f"`{name}` can't be set while `fit` holds the optimizer's state. In a callback, "
                "reach the optimizer through `self.model.optimizer`, which fetches the state."
            )

    @property
    def learning_rate(self) -> Any:
        if self._rate.variable is not None:
            return self._rate.variable
        return self._rate.at(keras.ops.convert_to_tensor(self.iterations))

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        is_tensor = keras.ops.is_tensor(learning_rate) or isinstance(learning_rate, keras.Variable)
        learning_rate = rate.check(float(learning_rate) if is_tensor else learning_rate)
        variable = self._rate.variable
        if callable(learning_rate):
            if self._state is not None and self._state.is_traced:
                raise ValueError(
                    "Can't set `learning_rate` to a schedule: the training step has been compiled "
                    "without it. Assign numbers from a callback, or create a new optimizer."
                )
            self._replace_rate(learning_rate)
        elif variable is None:
            raise TypeError(
                "This optimizer follows a schedule, so `learning_rate` can't be set to a number. "
                "Create it with a number to change the rate by hand or from a callback."
            )
        else:
            self._require_access("learning_rate")
            variable.assign(np.asarray(learning_rate, variable.dtype))
            self._rate = rate.Rate(variable, learning_rate)

    def _replace_rate(self, source: Any, number: float | None = None) -> None:
        if self._rate.variable is not None:
            self._untrack_variable(self._rate.variable)
        self._learning_rate = source
        self._rate = rate.Rate(source, number)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Leave out these weights, and those whose name matches one of the patterns."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        weights = list(var_list or ())
        self._exclusions = Exclusions(
            patterns=[var_names] if isinstance(var_names, str) else list(var_names or ()),
            paths=[short_path(path_of(weight)) for weight in weights],
            keys={self._var_key(weight) for weight in weights},
        )

    def get_config(self) -> dict[str, Any]:
        if self._state is not None:
            self._store(self._settings.changed_in(self._state.hyperparameters))
        config = {**super().get_config(), **self._settings.values}
        # A subclass may keep an argument as a plain attribute, without declaring an option.
        for name in inspect.signature(type(self).__init__).parameters:
            if name not in config and name in self.__dict__:
                config[name] = getattr(self, name)
        if self._rate.variable is not None:
            config["learning_rate"] = self._rate.number()
        if exclusions := self._exclusions.config():
            config["weight_decay_exclusions"] = exclusions
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        exclusions = config.pop("weight_decay_exclusions", {})
        optimizer = super().from_config(config, custom_objects)
        optimizer._exclusions = Exclusions(**exclusions)
        return optimizer

    def _built_state(self) -> State:
        if self._state is None:
            raise ValueError(
                "The optimizer has no state yet. Train, or call `optimizer.build(variables)`."
            )
        return self._state
