from keras_optim.modifiers.base import Modifier
from keras_optim.rules import ops
from keras_optim.rules.rule import Slots, Step, Tensor, Update


class Cautious(Modifier):
    """Moves only the elements whose change goes against their gradient (Liang et al., 2024).

        φ = 1 where Δ·g < 0, and else 0          Δ is the wrapped optimizer's change
        w ← w + Δ·φ / max(mean(φ), 0.001)        the mean is over each weight

    Decoupled weight decay is not masked.
    """

    def modify(self, change: Tensor, gradient: Tensor, slots: Slots, step: Step) -> Update:
        # The product of two small numbers could round to zero.
        descends = ops.maximum(-ops.sign(change) * ops.sign(gradient), 0.0)
        return Update(change * descends * (1 / ops.maximum(ops.mean(descends), 1e-3)))
