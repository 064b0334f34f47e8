"""The study loop on PyTorch: the model's steps, one after the other."""

from typing import Any

import numpy as np
import torch

from keras_optim.backends.base import Tensor
from keras_optim.backends.base_loop import BaseLoop, take


def _rows(data: Any, rows: np.ndarray) -> Any:
    return take(data, rows, lambda tensor, rows: tensor[torch.as_tensor(rows)])


class Loop(BaseLoop):
    def train(self, data: Any, batches: np.ndarray, span: range, rates: Tensor) -> np.ndarray:
        variable, counter, batches_per_update = self.control
        self.model.train()
        self.model.make_train_function()
        losses = []
        for index in span:
            variable.value.detach().copy_(rates[counter.value // batches_per_update])
            self.model.reset_metrics()
            logs = self.model.train_function([_rows(data, batches[index])])
            losses.append(torch.as_tensor(logs["loss"]).detach().float().mean())
        return torch.stack(losses).cpu().numpy()

    def test(self, data: Any, batches: np.ndarray) -> dict[str, Any]:
        self.model.eval()
        self.model.make_test_function()
        return self.model.test_function(_rows(data, rows) for rows in batches)

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)  # Keras' dropout draws from PyTorch's own generator.
