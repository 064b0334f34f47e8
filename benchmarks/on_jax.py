"""Steps on JAX, under `jit` with donated buffers. Each ends when the device has finished."""

import importlib.util

import jax
from jax.experimental.sparse import BCOO

from benchmarks.cases import Case


def _in_place(function, state, gradients):
    compiled = jax.jit(function, donate_argnums=0)

    def step():
        nonlocal state
        state = jax.block_until_ready(compiled(state, gradients))

    return step


def keras_step(optimizer, weights, gradients, xla=True):
    optimizer.build(weights)
    state = ([each.value for each in weights], [each.value for each in optimizer.variables])
    return _in_place(lambda s, g: optimizer.stateless_apply(s[1], g, s[0]), state, gradients)


def native_steps(case: Case, make_tensors):
    if case.optax is None or importlib.util.find_spec("optax") is None:
        return {}
    import optax

    name, options = case.optax
    peer = (getattr(optax, name, None) or getattr(optax.contrib, name))(1e-3, **options)

    def step(state, gradients):
        changes, slots = peer.update(gradients, state[1], state[0])
        return optax.apply_updates(state[0], changes), slots

    def make():
        weights = make_tensors()
        # Some keep the weights themselves in their state, and a buffer can be donated only once.
        slots = jax.tree.map(jax.numpy.copy, peer.init(weights))
        return _in_place(step, (weights, slots), make_tensors())

    return {"Optax": make}


def lookahead_peer(make_tensors):
    import optax

    peer = optax.lookahead(optax.adamw(1e-3), 6, 0.5)
    weights = optax.LookaheadParams(make_tensors(), make_tensors())

    def step(state, gradients):
        changes, slots = peer.update(gradients, state[1], state[0])
        return optax.apply_updates(state[0], changes), slots

    return "Optax", _in_place(step, (weights, peer.init(weights)), make_tensors())


def lbfgs_peer(model, x, y):
    """Yields the loss before each iteration."""
    import optax

    def loss(weights):
        return jax.numpy.mean((model.stateless_call(weights, [], x)[0] - y) ** 2)

    @jax.jit
    def step(weights, state):
        value, gradient = optax.value_and_grad_from_state(loss)(weights, state=state)
        changes, state = peer.update(
            gradient, state, weights, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(weights, changes), state, value

    peer, weights = optax.lbfgs(), [each.value for each in model.trainable_weights]
    state = peer.init(weights)
    while True:
        weights, state, value = step(weights, state)
        yield float(value)


def sparse_rows(indices, values, shape):
    return BCOO((values, indices[:, None]), shape=shape)


def copier(tensor):
    """Reads two tensors and writes one, in place."""
    return _in_place(lambda target, source: target + source, tensor.copy(), tensor)


# On a GPU, steps are queued, and `wait` ends a burst of them. Each maker returns the step, and a
# function that gives its scratch memory.


def random_tensors(shapes, dtype):
    key = jax.random.key(0)
    return [(0.02 * jax.random.normal(key, shape)).astype(dtype) for shape in shapes]


def wait(step):
    jax.block_until_ready(step.state)


def _queued(function, state, gradients):
    def step():
        if step.compiled is None:
            step.compiled = (
                jax.jit(function, donate_argnums=0).lower(step.state, gradients).compile()
            )
        step.state = step.compiled(step.state, gradients)

    step.state, step.compiled = state, None
    return step, lambda: step.compiled.memory_analysis().temp_size_in_bytes


def queued_keras_step(optimizer, weights, gradients):
    optimizer.build(weights)
    state = ([each.value for each in weights], [each.value for each in optimizer.variables])
    return _queued(
        lambda s, g: tuple(map(list, optimizer.stateless_apply(s[1], g, s[0]))), state, gradients
    )


def _optax(make_peer):
    def make(shapes, dtype):
        import optax

        peer, weights = make_peer(optax), random_tensors(shapes, dtype)

        def step(state, gradients):
            changes, slots = peer.update(gradients, state[1], state[0])
            return optax.apply_updates(state[0], changes), slots

        return _queued(step, (weights, peer.init(weights)), random_tensors(shapes, dtype))

    return "optax", make


GPU_PEERS = {
    **dict.fromkeys(("AdamW", "AdamW, bfloat16 weights"), _optax(lambda optax: optax.adamw(1e-3))),
    "AdamW, `global_clipnorm`": _optax(
        lambda optax: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    ),
    "Muon": _optax(lambda optax: optax.contrib.muon(1e-3)),
}
GPU_ROWS = (*GPU_PEERS, "AdamW, int8 state", "SOAP")
