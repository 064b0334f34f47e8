"""Runs SciPy's L-BFGS-B, keeps the best point, and says why it stopped."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import threadpoolctl

from keras_optim.lbfgs.objective import Objective

#: The most points that one line search tries.
_LINE_SEARCH_STEPS = 40


class Search:
    """One L-BFGS run. `best` always holds the vector with the lowest loss so far."""

    def __init__(self, objective: Objective, lower_bounds: np.ndarray | None, memory: int) -> None:
        self._objective, self._memory = objective, memory
        self._bounds = None if lower_bounds is None else scipy.optimize.Bounds(lower_bounds, np.inf)
        start = objective.start
        self.best = start if lower_bounds is None else np.maximum(start, lower_bounds)
        self.best_loss = math.inf
        self.losses: list[float] = []
        self._gradient = np.zeros_like(start)
        self._has_met_nan = self._is_stopped = False

    def _evaluate(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = self._objective(vector)
        if not (math.isfinite(loss) and math.isfinite(gradient.sum())):
            self._has_met_nan = True
            # A NaN would end the line search. Report a higher loss and a reversed gradient instead,
            # so that it tries a shorter step.
            return self.best_loss + abs(self.best_loss) + 1, -self._gradient
        if loss < self.best_loss:
            self.best, self.best_loss, self._gradient = vector.copy(), loss, gradient
        return loss, gradient

    def run(self, max_iterations: int, after_iteration: Callable[[float], bool]) -> str:
        """Minimise, and return why it stopped. `after_iteration(loss)` returns False to stop."""

        def callback(intermediate_result: Any) -> None:
            self.losses.append(self.best_loss)
            self._is_stopped = not after_iteration(self.best_loss)
            if self._is_stopped:
                raise StopIteration

        self._evaluate(self.best)
        if self._has_met_nan:
            return (
                "The loss or its gradient is not finite at the starting weights, so nothing has "
                "changed. Look for a NaN in the data, and for a root or a logarithm of 0."
            )
        options = {"maxcor": self._memory, "maxls": _LINE_SEARCH_STEPS, "maxfun": math.inf}
        before = math.inf
        # Restart SciPy for as long as the loss improves. After a failed line search, discarding the
        # curvature history often helps.
        while self.best_loss < before and len(self.losses) < max_iterations:
            before, self._has_met_nan = self.best_loss, False
            left = {"maxiter": max_iterations - len(self.losses), "ftol": 0, "gtol": 0}
            # SciPy's BLAS threads spin while they wait, and would take the backend's cores.
            with threadpoolctl.threadpool_limits(1, "blas"):
                scipy.optimize.minimize(
                    self._evaluate,
                    self.best,
                    method="L-BFGS-B",
                    jac=True,
                    bounds=self._bounds,
                    callback=callback,
                    options=options | left,
                )
            if self._is_stopped:
                return f"A callback stopped it after {len(self.losses):,} iterations."
        return self._reason(max_iterations)

    def _reason(self, max_iterations: int) -> str:
        losses, loss = self.losses, self.best_loss
        if len(losses) >= max_iterations:
            span = max(len(losses) // 10, 1)
            earlier = losses[max(len(losses) - 1 - span, 0)]
            return (
                f"It reached `max_iterations={max_iterations}`. The loss went from {earlier:.4g} "
                f"to {loss:.4g} in the last tenth of them. To go on, call `minimize` again."
            )
        start = f"After {len(losses):,} iterations, at a loss of {loss:.4g},"
        if self._has_met_nan:
            return (
                f"{start} every step downhill met a NaN or an infinity. Look for a root, a "
                "logarithm or a division that the weights can bring to 0."
            )
        if not self._gradient.any():
            return (
                f"{start} the gradient is exactly zero. If that loss is too high, the units may be "
                "dead, so try other starting weights."
            )
        dtype = self._objective.flat.dtype
        advice = (
            "This is a local minimum, or a kink such as ReLU's. For a lower loss, try other "
            "starting weights or a smooth activation."
            if dtype == "float64"
            else "For a lower loss, try float64. If the model has ReLUs, try a smooth activation."
        )
        return f"{start} it converged: no step lowers the loss in {dtype}. {advice}"
