"""`KERAS_BACKEND=jax python -m benchmarks [SECTION ...]` prints Markdown tables."""

import argparse
import importlib
import importlib.util
import os

from benchmarks import page, timing
from benchmarks.cases import CASES, MATRIX_CASES

#: Each section is a function of that name, in this module.
SECTIONS = {
    "large": "steps",
    "small": "steps",
    "matrices": "steps",
    "features": "steps",
    "lookahead": "modifiers",
    "first_call": "steps",
    "sparse": "steps",
    "memory": "memory",
    "interfaces": "training",
    "minimize": "lbfgs",
    "logger": "logger",
    "recover": "logger",
    "study": "tracked",
    "optuna": "tuning",
    "gpu": "gpu",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(SECTIONS)}. By default all but the last"
    )
    names = [*CASES, *MATRIX_CASES]
    parser.add_argument("--optimizers", nargs="+", choices=names, default=names)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"unknown section: {', '.join(unknown)}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

    import keras

    from keras_optim.backends.active import backend

    name = keras.config.backend()
    device = backend.device_name()
    print(f"\n## {name} {importlib.import_module(name).__version__}, Keras {keras.__version__}")
    print(f"\nOn {device}, with {os.cpu_count()} CPU cores.")
    for section in arguments.sections or list(SECTIONS)[:-1]:
        if (
            section in ("logger", "recover", "study", "optuna")
            and importlib.util.find_spec("mlflow") is None
        ):
            print(f"\nSkipped `{section}`, which needs MLflow.")
            continue
        module = importlib.import_module(f"benchmarks.{SECTIONS[section]}")
        getattr(module, section)(arguments.optimizers)
        if arguments.write and timing.printed:
            kind = "cpu" if device.lower() == "cpu" else "gpu"
            page.write(f"{section} {name} {kind}", "\n".join(timing.printed))
        timing.printed.clear()


if __name__ == "__main__":
    main()
