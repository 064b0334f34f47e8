from typing import Any

from keras_optim.optimizers.adam import Adam


class AdamW(Adam):
    """`Adam` with decoupled weight decay (Loshchilov and Hutter, 2019).

        w ← w − η·λ·w, then Adam's step          λ = `weight_decay`

    As in Keras, PyTorch and Optax, `λ` is multiplied by the whole learning rate; the paper
    multiplies it by the schedule's factor only. The default `λ` is Keras'.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float | None = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, weight_decay=weight_decay, **kwargs
        )
