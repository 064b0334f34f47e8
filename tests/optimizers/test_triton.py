"""Generated GPU kernels: on a GPU, or on a CPU under Triton's interpreter (`make test-triton`)."""

import sys
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import HAS_GPU, IS_INTERPRETED, array, recorded_operators, tensor, weight
from tests.optimizers.reference import Reference

pytestmark = [
    pytest.mark.triton,
    pytest.mark.backend("torch"),
    pytest.mark.skipif(not (HAS_GPU or IS_INTERPRETED), reason="needs a GPU or the interpreter"),
]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def problem(count, shape=(50, 50), dtype="float32"):
    values = np.random.default_rng(0).normal(size=(2, count, *shape))
    return [weight(each, dtype) for each in values[0]], [tensor(each, dtype) for each in values[1]]


@pytest.mark.parametrize("name", BY_NAME)
def test_every_rule_runs_in_kernels_with_every_feature(name):
    options = {"weight_decay": 0.1, "global_clipnorm": 1.0, "gradient_accumulation_steps": 2}
    ends = []
    for fused in (True, False):
        weights, gradients = problem(1, (6, 6), "bfloat16")
        optimizer = BY_NAME[name](0.05, use_ema=True, state_dtype="int8", fused=fused, **options)
        optimizer.add_group(weights, rate_multiplier=2.0)
        for _ in range(2):
            optimizer.apply(gradients, weights)
        assert ("Triton kernels" in optimizer.explain()) == fused
        ends.append(array(weights[0]))
    assert_allclose(*ends, rtol=2**-7)


@pytest.mark.parametrize(
    ("name", "options", "launches"),
    [
        ("adamw", {"state_dtype": "int8", "use_ema": True}, 1),
        # A pass that sums is followed by a small launch that adds up its tiles.
        ("adamw", {"global_clipnorm": 1.0}, 3),
        ("lamb", {}, 3),
        ("prodigy", {}, 4),
    ],
)
@pytest.mark.parametrize("count", [1, 5])
def test_a_step_is_a_launch_a_pass_and_one_small_copy(name, options, launches, count, torch):
    from keras_optim.kernels.gpu.kernel import Launchable

    weights, gradients = problem(count)
    optimizer = BY_NAME[name](**options)
    spy = mock.patch.object(Launchable, "__call__", autospec=True, side_effect=Launchable.__call__)
    with spy as launched, recorded_operators() as calls:
        optimizer.apply(gradients, weights)
        launched.reset_mock()
        calls.clear()
        optimizer.apply(gradients, weights)
    names = [call.name for call in calls]
    assert launched.call_count == launches
    assert names.count("_to_copy") == 1
    assert not {"_local_scalar_dense", "copy_"} & set(names)
    assert max(each.numel() for call in calls for each in call.results) < 200


@pytest.mark.parametrize("size", [0, 1, 33, 1023, 1024, 2048, 4097])
@pytest.mark.parametrize("offset", [0, 1])
def test_every_element_and_no_other_is_updated_at_any_alignment(size, offset):
    """DDP's gradients are views of one bucket, at any offset."""
    memory = tensor(np.zeros(size + 8))
    variable = weight(np.zeros(size))
    variable.value.data = memory[4 : 4 + size]
    gradient = tensor(np.arange(size + offset))[offset:]
    keras_optim.Momentum(1.0, clipnorm=1e9).apply([gradient], [variable])
    assert_allclose(array(memory), np.pad(-array(gradient), 4), rtol=1e-6)


def test_every_run_gives_the_same_bits():
    def train():
        weights, gradients = problem(2, (2000, 1001) if HAS_GPU else (70, 70))
        optimizer = keras_optim.Lamb(0.1, global_clipnorm=1.0, state_dtype="int8")
        for _ in range(2):
            optimizer.apply(gradients, weights)
        return list(map(array, weights))

    assert_array_equal(train(), train())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda _: mock.patch.dict(sys.modules, triton=None), "Triton is not installed"),
        (lambda table: mock.patch.dict(table, add="{0} - {1}"), "disagrees with NumPy"),
        (lambda table: mock.patch.dict(table, add="tl.nothing({0})"), "can't be compiled or run"),
    ],
)
def test_without_a_good_kernel_the_portable_way_runs_with_one_warning(fault, reason):
    from keras_optim.kernels.gpu import source

    class Own(keras_optim.Optimizer):
        def rule(self, gradient, slots, step):
            return keras_optim.Update(gradient * len(reason))  # A kernel that no other test has.

    weights = [weight([1.0, 2.0]), weight([1.0, 2.0], "float16")]
    optimizer = Own()
    with fault(source._SPELLINGS), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            optimizer.apply([tensor([1.0, 0.0], each.dtype) for each in weights], weights)
    assert [reason in str(each.message) for each in caught] == [True]
    assert reason in optimizer.explain()
    assert_allclose(list(map(array, weights)), [[1 + 2 * len(reason), 2]] * 2)


@needs_gpu
def test_a_step_is_in_the_current_stream_and_waits_for_nothing(torch):
    weights, gradients = problem(2)
    optimizer = keras_optim.SGD(1.0, global_clipnorm=1e9)
    optimizer.apply(gradients, weights)
    expected, stream = array(weights[0]) - 3 * array(gradients[0]), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        gradients[0].mul_(3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.apply(gradients, weights)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_allclose(array(weights[0]), expected, atol=1e-5)


@needs_gpu
def test_under_distributed_data_parallel(torch):
    module = torch.nn.Sequential(torch.nn.Linear(33, 77), torch.nn.Linear(77, 3)).cuda()
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        weights, optimizer = (
            [keras.Variable(each) for each in module.parameters()],
            keras_optim.Adam(0.1),
        )
        reference = Reference("adam", {}, list(map(array, weights)), 0.1)
        for _ in range(3):
            parallel.zero_grad()
            parallel(torch.randn(8, 33, device="cuda")).square().mean().backward()
            gradients = [each.grad for each in module.parameters()]
            reference.apply(list(map(array, gradients)))
            optimizer.apply(gradients, weights)
    finally:
        torch.distributed.destroy_process_group()
    assert "Triton kernels" in optimizer.explain()
    for variable, expected in zip(weights, reference.weights, strict=True):
        assert_allclose(array(variable), expected, atol=1e-5)


def test_a_tracked_transformer_with_int8_state_follows_the_reference():
    mlflow = pytest.importorskip("mlflow")
    keras.utils.set_random_seed(0)
    tokens = keras.Input((8,), dtype="int32")
    x = keras.layers.Embedding(20, 16)(tokens)
    x = x + keras.layers.MultiHeadAttention(2, 8, use_bias=False)(x, x, use_causal_mask=True)
    model = keras.Model(
        tokens, keras.layers.Dense(20, "softmax")(keras.layers.LayerNormalization()(x))
    )
    optimizer = keras_optim.AdamW(0.01, global_clipnorm=1.0, state_dtype="int8")
    model.compile(optimizer, "sparse_categorical_crossentropy")
    starts = list(map(array, model.trainable_weights))
    reference, apply = Reference("adamw", {"global_clipnorm": 1.0}, starts, 0.01), optimizer.apply

    def apply_both(gradients, weights):
        reference.apply(list(map(array, gradients)))
        apply(gradients, weights)

    vars(optimizer)["apply"] = apply_both
    text = np.random.default_rng(0).integers(20, size=(48, 8))
    logger = keras_optim.tracking.MLflowLogger(tracking_uri="sqlite:///mlflow.db")
    history = model.fit(text, (text + 1) % 20, 16, epochs=2, callbacks=[logger], verbose=0)

    assert optimizer.explain().endswith(": Triton kernels.")
    assert history.history["loss"][1] < history.history["loss"][0]
    for variable, start, end in zip(
        model.trainable_weights, starts, reference.weights, strict=True
    ):
        assert np.linalg.norm(array(variable) - end) < 0.05 * np.linalg.norm(end - start)
    client = mlflow.MlflowClient("sqlite:///mlflow.db")
    assert len(client.get_metric_history(logger.run_id, "loss")) == 6
