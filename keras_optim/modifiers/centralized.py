from keras_optim.modifiers.base import Modifier
from keras_optim.rules import ops
from keras_optim.rules.rule import Step, Tensor


class Centralized(Modifier):
    """Centres each matrix's gradient before the wrapped optimizer sees it (Yong et al., 2020).

        g ← g − mean(g)                          the mean is over the matrix's input axes

    Biases and gains are left alone, and so is a matrix with one input, which could never learn.
    """

    def modify_gradient(self, gradient: Tensor, step: Step) -> Tensor:
        if step.matrix is None or step.matrix.shape[-2] == 1:
            return gradient
        return gradient - ops.mean(gradient, step.matrix.input_axes)
