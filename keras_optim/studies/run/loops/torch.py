"""The study loop on PyTorch: the model's steps, or recordings of them, one after the other."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import torch

from keras_optim.backends.base import Tensor, Variable
from keras_optim.interop import torch_replay
from keras_optim.studies.plan import data
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.run.loops.base import BaseLoop, Block, Chunk, Steps


def _batches(item: Any) -> Iterable[Any]:
    """The batches of a block, or else the one batch that was given."""
    if not isinstance(item, Block):
        return [item]
    matrix = keras.ops.convert_to_tensor(item.matrix[: item.steps])
    return (data.map_arrays(lambda array, rows=rows: array[rows], item.data) for rows in matrix)


class TorchLoop(BaseLoop):
    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        is_safe = torch_replay.is_safe(model, problem.compile_arguments(model))
        self.train_step, self.test_step = torch_replay.steps_of(model, is_safe and not self.tallied)

    @staticmethod
    def convert(leaf: Any) -> Any:
        return keras.ops.convert_to_tensor(leaf if torch.is_tensor(leaf) else data.to_numpy(leaf))

    def compile(self, function: Callable[..., Any], written: list[Variable]) -> Callable[..., Any]:
        return function if written else torch.no_grad()(function)

    def step(self, batch: Any, rates: Tensor) -> list[Tensor]:
        """The parts of the row stay apart, since the counter may be on another device."""
        counter = self.inspector.counter.value.detach()
        self.rate.value.detach().copy_(rates[self.slot(int(counter))])
        loss = torch.as_tensor(self.train_step(batch)["loss"]).detach().float().mean()
        tallies = (each.value.detach().float().flatten().clone() for each in self.tallied)
        return [loss, counter.clone(), *tallies]

    def to_table(self, rows: list[Any]) -> np.ndarray:
        columns = [data.to_numpy(torch.stack(each)) for each in zip(*rows, strict=True)]
        return np.column_stack(columns).astype("float32")

    def train(self, chunk: Chunk, observed: np.ndarray, rates: Tensor) -> Steps:
        self.model.train()
        batches = _batches(chunk) if isinstance(chunk, Block) else chunk
        return super().train(batches, observed, rates)

    def test(self, items: Iterable[Any]) -> tuple[dict[str, Tensor], int]:
        self.model.eval()
        return super().test(batch for item in items for batch in _batches(item))
