"""The study loop on PyTorch: the model's steps, or recordings of them, one after the other."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from keras_optim.backends.base import Tensor
from keras_optim.interop.torch_replay import Replay, is_all_keras
from keras_optim.studies.plan.data import map_arrays
from keras_optim.studies.plan.problem import Problem
from keras_optim.studies.run.loops.base import BaseLoop, Block, Steps, to_numpy


def _batches(block: Block) -> Iterator[Any]:
    for rows in keras.ops.convert_to_tensor(block.matrix[: block.steps]):
        yield map_arrays(lambda tensor, rows=rows: tensor[rows], block.data)


class TorchLoop(BaseLoop):
    @staticmethod
    def convert(leaf: Any) -> Any:
        return keras.ops.convert_to_tensor(leaf if torch.is_tensor(leaf) else to_numpy(leaf))

    def __init__(self, model: keras.Model, problem: Problem) -> None:
        super().__init__(model, problem)
        model.make_train_function()
        model.make_test_function()
        self._test = lambda batch: model.test_function([batch])
        self._train = self._train_step
        if not self.tallied and is_all_keras(model, problem.compile_arguments(model)):
            self._train, self._test = Replay(model, self._train), Replay(model, self._test)

    def _train_step(self, batch: Any) -> dict[str, Tensor]:
        self.model.reset_metrics()
        return {"loss": torch.as_tensor(self.model.train_function([batch])["loss"]).detach()}

    def train_block(self, block: Block, observed: np.ndarray, rates: Tensor) -> Steps:
        return self.train_batches(_batches(block), observed, rates)

    def train_batches(self, batches: Iterable[Any], observed: np.ndarray, rates: Tensor) -> Steps:
        self.model.train()
        rate, counter = self.rate.value.detach(), self.counter.value.detach()
        results, seen = [], {}
        for index, batch in enumerate(batches):
            rate.copy_(rates.take(self.slot(counter).long()))
            with torch.no_grad():
                starts = self.inspector.starts() if observed[index] else None
            loss = self._train(batch)["loss"]
            with torch.no_grad():
                tallies = (each.value.float().flatten() for each in self.tallied)
                results.append([loss.float().mean(), counter.clone(), *map(torch.clone, tallies)])
                if observed[index]:
                    seen[index] = self.inspector.read(starts, rate)
        # The device is read only here, once for each column.
        columns = [to_numpy(torch.stack(each)) for each in zip(*results, strict=True)]
        return self.gathered(list(np.column_stack(columns).astype("float32")), seen)

    def test_blocks(self, blocks: Iterable[Block]) -> dict[str, Tensor]:
        return self.test_batches(batch for block in blocks for batch in _batches(block))

    def test_batches(self, batches: Iterable[Any]) -> dict[str, Tensor]:
        self.model.eval()
        self.model.reset_metrics()
        logs = {}
        for batch in batches:
            logs = self._test(batch)
        return logs

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)  # Keras' dropout draws from PyTorch's own generator.
