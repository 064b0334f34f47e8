"""The parts that `pip install .` leaves out."""

import importlib.util

_TRACKING = (
    *("cloudpickle", "filelock", "jinja2", "loky", "matplotlib", "mlflow", "optuna"),
    *("pandas", "rich", "sentencepiece", "sklearn", "sqlalchemy"),
)


def require(part: str, *modules: str) -> None:
    """Raise an `ImportError` that says what to install, unless these modules are there."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"{part} needs the extra [tracking], and {missing[0]} is missing. In keras-optim's "
            "folder, run: pip install '.[tracking]'"
        )


def require_tracking(part: str) -> None:
    require(part, *_TRACKING)
