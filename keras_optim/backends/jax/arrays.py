"""A graph's operations in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_optim.lowering.arrays import Arrays, Tensor

_ONE_ELEMENT = jax.lax.GatherDimensionNumbers((), (0,), (0,))


def _factorise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """On a CPU, one matrix at a time.

    For a stack, jaxlib blocks one of XLA's threads until the others have done the work. When every
    thread has taken a stack, they all wait forever.
    """

    def in_turn(stack: Tensor) -> Tensor:
        return jax.lax.map(function, stack.reshape(-1, *stack.shape[-2:])).reshape(stack.shape)

    if x.ndim == 2 or not isinstance(x, jax.core.Tracer):
        return function(x)
    return jax.lax.platform_dependent(x, cpu=in_turn, default=function)


class JaxArrays(Arrays):
    def barrier(self, tensors: Any) -> Any:
        return jax.lax.optimization_barrier(tensors)

    def unstack(self, x: Tensor) -> list[Tensor]:
        return list(jnp.unstack(x))

    def scatter_scalars(self, vectors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        first = next(iter(vectors.values()), None)
        if not isinstance(first, jax.core.Tracer):
            return super().scatter_scalars(vectors)
        # Behind a barrier, all weights of one shape get the same kernel, which is compiled once.
        # XLA would otherwise put the index into each, or merge those that read the same vectors.
        own = [self.barrier((np.array([index], "int32"), vectors)) for index in range(len(first))]
        gather = functools.partial(
            jax.lax.gather,
            dimension_numbers=_ONE_ELEMENT,
            slice_sizes=(1,),
            mode="promise_in_bounds",
        )
        return {name: [gather(each[name], index) for index, each in own] for name in vectors}

    def squares(self, x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
        if not keepdims:
            return super().squares(x, axes)
        # XLA would store the squares, if sums along two different axes shared them.
        every = list(range(x.ndim))
        kept = [axis for axis in every if axis - x.ndim not in axes]
        return jnp.expand_dims(jnp.einsum(x, every, x, every, kept, precision="highest"), axes)

    @functools.partial(jax.jit, static_argnums=0)
    def checksum(self, x: Tensor) -> Tensor:
        return super().checksum(x)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, precision="highest")

    def eigh(self, x: Tensor) -> Tensor:
        return _factorise(super().eigh, x)

    def qr(self, x: Tensor) -> Tensor:
        return _factorise(super().qr, x)

    def choose(
        self, condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        # Outside a trace, `cond` would compile its fresh closures on every call.
        if not isinstance(condition, jax.core.Tracer):
            return if_true() if condition else if_false()
        return jax.lax.cond(condition, if_true, if_false)
