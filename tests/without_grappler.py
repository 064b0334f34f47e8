"""A pytest plug-in that spares thousands of tiny TensorFlow graphs their optimisation.

Tests in processes of their own, and `make test-oldest`, still run with it.
"""

import tensorflow as tf

tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
