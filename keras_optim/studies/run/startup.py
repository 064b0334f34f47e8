"""Starting a process that trains. Importing this module loads no backend."""

import gc
import importlib
import os
import pickle
import sys
import tempfile
import threading
import time

#: Processes share cores and GPUs, so none may busy-wait on a core or claim all of a GPU's memory.
SHARING = {"OMP_WAIT_POLICY": "PASSIVE", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
SHARING |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def load_libraries(*modules: str) -> None:
    """Native libraries log before any setting can stop them, so that is shown only on failure."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    gc.disable()  # Modules never become garbage, and searching them for it costs seconds.
    with os.fdopen(os.dup(2), "wb") as stderr, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            keras = importlib.import_module("keras")
            keras.ops.zeros(())  # Looks for devices.
            keras.utils.set_random_seed(0)  # Imports TensorFlow if it is installed, on any backend.
            for module in modules:
                importlib.import_module(module)
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)
            gc.freeze()
            gc.enable()


def start_worker(parent: int, pickled_setup: bytes) -> None:
    """The setup is a function that comes pickled, because unpickling it imports Keras."""

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    load_libraries()
    pickle.loads(pickled_setup)()
