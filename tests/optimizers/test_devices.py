"""Two devices against one on the whole batch. Each runs in a process of its own, as it must."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keras_optim
from keras_optim.optimizers import BY_NAME
from tests.helpers import array, fit, run_python, small_model
from tests.optimizers.cases import KINDS

BUSY = {"global_clipnorm": 0.5, "gradient_accumulation_steps": 2, "weight_decay": 0.1}


def cases():
    """Each with clipping and accumulation, and one with everything else."""
    yield from (BY_NAME[name](0.02, **BUSY) for name in KINDS)
    # A larger factor would be singular at first, and its basis then follows the rounding.
    yield keras_optim.SOAP(0.02, max_precondition_dim=1, precondition_frequency=1)
    schedule = keras_optim.schedules.linear_warmup(0.05, 2)
    busy = {"clipnorm": 0.2, "use_ema": True, "ema_overwrite_frequency": 3, "skip_spikes": 1.01}
    yield keras_optim.Lookahead(keras_optim.Adam(schedule, **busy), sync_period=2)


def train_all(train):
    return [[array(each).tolist() for each in train(optimizer).weights] for optimizer in cases()]


def whole_batch(optimizer):
    model = small_model(optimizer)
    fit(model)
    return model


def assert_equal_runs(output):
    several, one = json.loads(output)
    assert len(several) == len(KINDS) + 2
    for actual, expected in zip(several, one, strict=True):
        for values, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-5)


TWO_TENSORFLOW_DEVICES = """
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    import keras
    from tests.optimizers.test_devices import *
"""


@pytest.mark.backend("tensorflow")
def test_mirrored_strategy():
    code = """
    def mirrored(optimizer):
        with strategy.scope():
            model = small_model(type(optimizer).from_config(optimizer.get_config()))
        fit(model)
        for variable in (*model.weights, *model.optimizer.variables):
            np.testing.assert_array_equal(*strategy.experimental_local_results(variable.value))
        return model

    print(json.dumps([train_all(mirrored), train_all(whole_batch)]))
    """
    assert_equal_runs(run_python(TWO_TENSORFLOW_DEVICES + code))


@pytest.mark.backend("tensorflow")
def test_mirrored_overflow_on_one_replica_and_sparse_gradients():
    code = """
    with strategy.scope():
        scaled, table = keras.Variable(1.0), keras.Variable(np.zeros((2, 1), "float32"))
        wrapper = keras.optimizers.LossScaleOptimizer(keras_optim.Adam(0.1), initial_scale=1.0)
        adagrad = keras_optim.Adagrad(0.1)
        wrapper.build([scaled])
        adagrad.build([table])

    def step(second):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        wrapper.apply([tf.where(replica == 0, 1.0, second)], [scaled])

    run = tf.function(lambda second: strategy.run(step, (second,)))
    run(tf.constant(np.inf))
    run(tf.constant(1.0))
    rows = lambda: tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]), tf.constant([2, 1]))
    tf.function(lambda: strategy.run(lambda: adagrad.apply([rows()], [table])))()
    print(np.hstack([array(scaled), array(wrapper.iterations), array(table).ravel()]).tolist())
    """
    assert json.loads(run_python(TWO_TENSORFLOW_DEVICES + code)) == pytest.approx([0.9, 1, 0, -0.1])


@pytest.mark.backend("jax")
def test_jax_data_and_model_parallelism():
    code = """
    import keras
    from keras import distribution
    from tests.optimizers.test_devices import *

    expected = train_all(whole_batch)
    mesh = distribution.DeviceMesh((2, 2), ("batch", "model"), distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*dense/kernel"] = ("model", None)

    def sharded(optimizer):
        keras.utils.clear_session(free_memory=False)  # Names the first layer "dense" again.
        distribution.set_distribution(engine)
        model = whole_batch(type(optimizer).from_config(optimizer.get_config()))
        kernel = model.weights[0].value
        for variable in model.optimizer.variables:
            if variable.shape == kernel.shape:
                assert variable.value.sharding.is_equivalent_to(kernel.sharding, 2), variable.path
        assert kernel.addressable_shards[0].data.shape == shard_shape
        return model

    for engine, shard_shape in [
        (distribution.DataParallel(), (4, 3)),
        (distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"), (2, 3)),
    ]:
        print(json.dumps([train_all(sharded), expected]))
    """
    devices = {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count=4 {os.environ['XLA_FLAGS']}",
        "JAX_PLATFORMS": "cpu",
    }
    data_parallel, model_parallel = run_python(code, **devices).splitlines()
    assert_equal_runs(data_parallel)
    assert_equal_runs(model_parallel)


def run_two_ranks(code):
    """Run `code` in two processes that are joined over gloo, and return what each printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = f"""
    import sys, torch.distributed
    rank = int(sys.argv[1])
    def join():
        address = "tcp://127.0.0.1:{port}"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    """
    environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "KERAS_TORCH_DEVICE": "cpu"}
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: run_python(start + code, rank, **environment), (0, 1)))


@pytest.mark.backend("torch")
def test_distributed_data_parallel():
    code = """
    from tests.helpers import regression
    from tests.optimizers.test_devices import *

    def half_batch(optimizer):
        model = small_model(optimizer)
        x, y = regression()
        model.fit(x[rank::2], y[rank::2], batch_size=4, shuffle=False, verbose=0)
        assert isinstance(model.ddp_model, torch.nn.parallel.DistributedDataParallel)
        return model

    expected = train_all(whole_batch)
    join()
    print(json.dumps([train_all(half_batch), expected]))
    torch.distributed.destroy_process_group()
    """
    for output in run_two_ranks(code):
        assert_equal_runs(output.splitlines()[-1])
