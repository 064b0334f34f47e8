"""A graph's operations in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_optim.lowering.arrays import Arrays, Tensor

_ONE_ELEMENT = jax.lax.GatherDimensionNumbers((), (0,), (0,))


class JaxArrays(Arrays):
    def barrier(self, tensors: Any) -> Any:
        return jax.lax.optimization_barrier(tensors)

    def unstack(self, x: Tensor) -> list[Tensor]:
        return list(jnp.unstack(x))

    def scatter_scalars(self, vectors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        first = next(iter(vectors.values()), None)
        if not isinstance(first, jax.core.Tracer):
            return super().scatter_scalars(vectors)
        # With a visible index, each weight's kernel would differ by it and be compiled anew.
        indices = self.barrier([jnp.full(1, index, np.int32) for index in range(len(first))])
        return {
            name: [
                jax.lax.gather(x, i, _ONE_ELEMENT, (1,), mode="promise_in_bounds") for i in indices
            ]
            for name, x in vectors.items()
        }

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, precision="highest")

    def choose(
        self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        # Outside a trace, `cond` would compile its fresh closures on every call.
        if not isinstance(condition, jax.core.Tracer):
            return if_true() if condition else if_false()
        return jax.lax.cond(condition, if_true, if_false)
