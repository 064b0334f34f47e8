"""What a study trains."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import keras

from keras_optim import checks
from keras_optim.interop import keras_internals
from keras_optim.studies.errors import StudyError, blaming
from keras_optim.studies.plan import data, sources


class Problem:
    """A model, a loss and data.

    Args:
        name: Shown in tables and figures.
        build_model: Returns a new Keras model. A study can tune its keywords. The model may wrap
            a shared backbone, and have its own `train_step`, whose logs must hold "loss". If it
            comes compiled, as a keras-hub task does, it keeps the loss and the metrics that are
            not given here.
        loss, loss_weights, metrics, weighted_metrics, jit_compile: As for `compile`.
        train: `(x, y)`, `(x, y, sample_weight)` or `(x,)`, each an array or a list or dict of
            arrays; or a stream of such batches: a `tf.data.Dataset`, `PyDataset` or `DataLoader`;
            or a function of the seed that returns any of these, or a generator.
        validation: Likewise. Rates and settings are chosen on it.
        test: Likewise. If given, the verdict is about it.
        batch_size: For arrays; "auto" is 32, and None the full batch. A stream keeps its own.
        epochs: How long a run is, unless the study says otherwise.
        steps_per_epoch: For a stream that never ends. The next epoch reads on from there.
        validation_steps: The most batches to read from `validation` and `test`.
        class_weight: As for `fit`.
        callbacks: A function that returns new callbacks for each run.
    """

    def __init__(
        self,
        *,
        name: str,
        build_model: Callable[[], keras.Model],
        train: Any,
        validation: Any,
        test: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Sequence[Any] | dict[str, Any] | None = None,
        weighted_metrics: Sequence[Any] | dict[str, Any] | None = None,
        batch_size: int | Literal["auto"] | None = "auto",
        epochs: int = 10,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Callable[[], Sequence[keras.callbacks.Callback]] | None = None,
        jit_compile: bool | str = "auto",
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name.strip()) <= 200:
            raise StudyError(f"`name` must be text of 1 to 200 characters. Received: {name!r}")
        if isinstance(build_model, keras.Model) or not callable(build_model):
            raise StudyError("`build_model` must be a function that returns a new model.")
        if callbacks is not None and not callable(callbacks):
            raise StudyError(
                "Each run needs callbacks of its own, so `callbacks` must be a function, such as "
                "lambda: [keras.callbacks.EarlyStopping()]."
            )
        self.name, self.build_model, self.callbacks = name.strip(), build_model, callbacks
        self.loss, self.loss_weights = loss, loss_weights
        self.metrics, self.weighted_metrics = (
            [each] if isinstance(each, str | keras.Metric) else each
            for each in (metrics, weighted_metrics)
        )
        self.epochs = checks.integer("epochs", epochs)
        self.jit_compile = checks.one_of("jit_compile", jit_compile, ("auto", True, False))
        with blaming("`class_weight`, a dict from the numbers of classes to weights,"):
            pairs = () if class_weight is None else class_weight.items()
            self.class_weight = {int(str(k)): checks.real("class_weight", v) for k, v in pairs}
        self.sources = {"train": sources.Source(train, "train", steps_per_epoch)}
        self.sources["validation"] = sources.Source(validation, "validation", validation_steps)
        if test is not None:
            self.sources["test"] = sources.Source(test, "test", validation_steps)
        self.batch_size = self._settle_batch_size(batch_size, list(self.sources.values()))
        self.steps_per_epoch, *_ = [each.length() for each in self.sources.values()]

    @property
    def train(self) -> Any:
        return self.sources["train"].given

    @property
    def validation(self) -> Any:
        return self.sources["validation"].given

    @property
    def keywords(self) -> dict[str, Any]:
        """What a study can tune besides the optimizer, each with its default."""
        found = inspect.signature(self.build_model).parameters.values()
        named = (p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return {each.name: each.default for each in named} | {"batch_size": self.batch_size}

    def changed(self, values: Mapping[str, Any]) -> "Problem":
        """This problem with other values for some of its `keywords`."""
        other, taken = copy.copy(self), inspect.signature(self.build_model).parameters
        if keywords := {name: value for name, value in values.items() if name in taken}:
            other.build_model = functools.partial(self.build_model, **keywords)
        if (size := values.get("batch_size", self.batch_size)) != self.batch_size:
            train = copy.copy(self.sources["train"])
            other.sources = {**self.sources, "train": train}
            if train.is_function and "batch_size" in inspect.signature(train.given).parameters:
                size = checks.integer("batch_size", size)
                train.given = functools.partial(train.given, batch_size=size)
            other.batch_size = other._settle_batch_size(size, [train])  # noqa: SLF001
            # An epoch keeps its number of rows, so that every batch size sees as much data.
            train.steps = train.steps and -(-train.steps * self.batch_size // other.batch_size)
            other.steps_per_epoch = train.length()
        return other

    def _settle_batch_size(self, asked: int | str | None, to_cut: list[sources.Source]) -> int:
        size = asked if asked in ("auto", None) else checks.integer("batch_size", asked)
        train = self.sources["train"]
        if sources.is_stream(opened := train.open(0)):
            own = data.row_count(train.sample(1)[0])
            if size not in ("auto", own):
                if not (isinstance(size, int) and sources.is_tf_data(opened)):
                    raise StudyError(
                        f"`train` comes in batches of {own}. Leave out `batch_size`. To tune it, "
                        "make `train` a function of `seed` and `batch_size`."
                    )
                train.batch_size = size
            size = train.batch_size or own
        else:
            rows = data.row_count(opened)
            size = min(rows, size if isinstance(size, int) else 32 if size else rows)
        for source in to_cut:
            if not sources.is_stream(source.open(0)):
                source.batch_size = size
        return size

    def new_model(self, seed: int) -> keras.Model:
        """As `build_model` returns it, with the starting weights and noise of this seed."""
        sources.seed_everything(seed)
        with blaming(f"`build_model` of '{self.name}'"):
            model = self.build_model()
        if not isinstance(model, keras.Model):
            raise StudyError(f"`build_model` must return a model, not {type(model).__name__}.")
        return model

    def compile_arguments(self, model: keras.Model) -> dict[str, Any]:
        names = ("loss", "loss_weights", "metrics", "weighted_metrics", "jit_compile")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        own = keras_internals.compiled_with(model) if model.compiled else {}
        return {name: value for name, value in own.items() if value is not None} | given

    def new_callbacks(self) -> list[keras.callbacks.Callback]:
        with blaming(f"`callbacks` of '{self.name}'"):
            callbacks = keras.tree.flatten(self.callbacks() or []) if self.callbacks else []
        if not all(isinstance(each, keras.callbacks.Callback) for each in callbacks):
            raise StudyError("`callbacks` must return a list of Keras callbacks.")
        return callbacks


def preprocess_of(model: keras.Model) -> sources.Preprocess:
    """What a keras-hub task's own `fit` applies to each batch."""
    is_unused = getattr(model, "preprocessor", True) is None
    return None if is_unused else getattr(model, "preprocess_samples", None)
