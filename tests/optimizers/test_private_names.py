"""The private names of Keras and the backends that we use. An upgrade that drops one fails here."""

import operator
import pkgutil

import keras
import pytest

from keras_optim.interop import keras_internals
from tests.helpers import BACKEND, fit, small_model, weight

pytestmark = pytest.mark.oldest

IMPORTED = {
    "tensorflow": [
        "tensorflow.compiler.tf2xla.python.xla:optimization_barrier",
        "tensorflow.core.function.polymorphism.function_cache:FunctionCache.lookup",
        "tensorflow.python.eager.execute:execute",
        "tensorflow.python.framework.op_def_library:apply_op",
        "tensorflow.python.ops.cond_v2:indexed_case",
        "tensorflow.python.ops.control_flow_util:GraphOrParentsInXlaContext",
        "tensorflow.python.saved_model.save_context:in_save_context",
    ],
    "jax": [],
    "torch": [
        "keras.src.backend.common.stateless_scope:in_stateless_scope",
        "keras.src.backend.torch.random:torch_seed_generator",
        "torch._C._dynamo.guards:TensorGuards",
        *(f"torch:_{name}" for name in ("disable_dynamo", "foreach_norm", "foreach_copy_")),
        *(f"torch._C:_{name}" for name in ("dispatch_keys", "is_any_autocast_enabled")),
    ],
}
ON_OPTIMIZER = """
    _check_variables_are_known _exclude_from_weight_decay _exclude_from_weight_decay_pattern
    _get_variable_index _iterations _learning_rate _variables
    _trainable_variables _trainable_variables_indices _var_key
    _iterations._value _iterations._direct_assign _iterations._constraint
"""
ON_MODEL = {
    "tensorflow": "distribute_strategy.extended._in_multi_worker_mode",
    "jax": "_jax_state _jax_state_synced",
    "torch": "",
}


def test_imported_names_and_attributes():
    optimizer = keras.optimizers.SGD()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = small_model(optimizer)
    fit(model)
    assert all(callable(pkgutil.resolve_name(name)) for name in IMPORTED[BACKEND])
    operator.attrgetter(*ON_OPTIMIZER.split())(optimizer)
    operator.attrgetter(
        "_symbolic_build",
        "_initialize_tracker",
        "_compute_loss",
        "_functional._nodes_by_depth",
        *ON_MODEL[BACKEND].split(),
    )(model)
    assert model.layers[0]._trainable_variables
    if hasattr(keras.optimizers, "MultiOptimizer"):
        mapping = keras.optimizers.OptimizerMap(optimizer)
        assert keras.optimizers.MultiOptimizer(mapping)._optimizer_map is not None


@pytest.mark.parametrize("name", keras_internals.SLOT_LISTS)
def test_where_keras_optimizers_keep_their_state(name):
    with_every_slot = {
        "SGD": {"momentum": 0.5},
        "RMSprop": {"momentum": 0.5, "centered": True},
        **{adam: {"amsgrad": True} for adam in ("Adam", "AdamW")},
    }
    options = {"use_ema": True, "gradient_accumulation_steps": 2, **with_every_slot.get(name, {})}
    optimizer = getattr(keras.optimizers, name)(**options)
    if not keras_internals.is_current(optimizer):
        pytest.skip("This Keras has an early Muon.")
    optimizer.build([weight()])
    assert keras_internals.state(optimizer).keys() == {
        *keras_internals.SLOT_LISTS[name],
        "gradient_sum",
        "average",
    }
    assert len(keras_internals.scalars(optimizer)) == (name == "Nadam")
