"""What a GPU needs of a step, checked without one: kernels, no waits, no retraces."""

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import stepper, tensor, weight
from tests.optimizers.cases import every_optimizer

MODES = ["both", "first", "second", "none"]


def demanding(name):
    schedule = keras_optim.schedules.linear_warmup(keras_optim.schedules.step_decay(0.1, 2), 3)
    return BY_NAME[name](
        schedule, weight_decay=0.1, global_clipnorm=1.0, gradient_accumulation_steps=2, use_ema=True
    )


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        *(({"bias_correction": mode}, "ResourceApplyAdam") for mode in MODES),
        ({"amsgrad": True, "weight_decay": 0.1}, "ResourceApplyAdamWithAmsgrad"),
        ({"fused": False}, None),
        ({"beta_2": 0.999999}, None),
    ],
)
def test_adam_calls_tensorflows_kernel(options, kernel):
    step = stepper(keras_optim.Adam(**options), [weight()])
    operations = step.get_concrete_function([tensor(1.0)]).graph.get_operations()
    called = [each.type for each in operations if each.type.startswith("ResourceApply")]
    assert called == ([kernel] if kernel else [])


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "options",
    [*({"bias_correction": mode} for mode in MODES), {"amsgrad": True, "weight_decay": 1}],
)
def test_adam_calls_pytorchs_kernel(options):
    torch = pytest.importorskip("torch")
    with torch.profiler.profile() as profile:
        keras_optim.Adam(**options).apply([tensor(1.0)], [weight()])
    assert "aten::_fused_adamw_" in {event.name for event in profile.events()}


@pytest.mark.backend("tensorflow")
@every_optimizer
def test_tensorflow_traces_once(name):
    optimizer = demanding(name)
    step = stepper(optimizer, [weight([1.0, 2.0])])
    for decay in (0.1, 0.2, 0.3):
        optimizer.weight_decay = decay
        step([tensor([1.0, 1.0])])
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.backend("jax")
@every_optimizer
def test_jax_neither_transfers_nor_retraces(name):
    jax = pytest.importorskip("jax")
    optimizer, variable = demanding(name), weight([1.0, 2.0])
    optimizer.build([variable])
    traces = []

    @jax.jit
    def step(state, gradients, values):
        traces.append(None)
        return optimizer.stateless_apply(state, gradients, values)

    values, state = [variable.value], [each.value for each in optimizer.variables]
    gradients = [tensor([1.0, 1.0])]
    values, state = step(state, gradients, values)
    with jax.transfer_guard("disallow"):
        for _ in range(3):
            values, state = step(state, gradients, values)
    assert len(traces) == 1


@pytest.mark.backend("jax")
@pytest.mark.parametrize("clipping", ["global_clipnorm", "clipnorm"])
def test_the_compiled_program_grows_in_step_with_the_number_of_tensors(clipping):
    jax = pytest.importorskip("jax")

    def operands(count):
        optimizer = keras_optim.Adam(**{clipping: 1.0})
        weights = [weight([1.0, 2.0]) for _ in range(count)]
        optimizer.build(weights)
        values, state = ([each.value for each in group] for group in (weights, optimizer.variables))
        lowered = jax.jit(optimizer.stateless_apply).lower(state, values, values)
        return lowered.compile().as_text().count("%")

    assert operands(40) <= 10 * operands(4)


@pytest.mark.backend("torch")
@every_optimizer
def test_pytorch_never_reads_from_the_weights_device(name):
    """Meta tensors have no values, so any read raises."""
    torch = pytest.importorskip("torch")
    with keras.device("meta"):
        weights = [keras.Variable("zeros", shape) for shape in [(3,), (200, 200)]]
    optimizer = demanding(name)
    for _ in range(4):
        optimizer.apply([torch.empty(each.shape, device="meta") for each in weights], weights)
    assert all(slot.value.is_meta for each in weights for slot in optimizer.slots(each).values())
    assert int(optimizer.iterations) == 2


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", ["nesterov", "rmsprop", "adam", "nadam", "radam", "lamb"])
def test_pytorch_compiles_one_graph_that_equals_the_eager_step(name):
    torch = pytest.importorskip("torch")
    results = []
    for compiled in (True, False):
        optimizer, variable = demanding(name), weight([1.0, 2.0])
        step = stepper(optimizer, [variable], compiled)
        step([tensor([1.0, 3.0])])
        with torch.compiler.set_stance("fail_on_recompile"):
            for decay in (0.2, 0.3, 0.4):
                optimizer.weight_decay = decay
                step([tensor([decay, 3.0])])
        results.append(variable.numpy())
    np.testing.assert_allclose(*results, rtol=1e-6)
