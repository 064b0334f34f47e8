"""What each command does: call the library, and print."""

import os
import shlex
import signal
import time
from pathlib import Path
from typing import Any

from keras_optim import studies
from keras_optim.cli import environment
from keras_optim.studies.run import startup
from keras_optim.tracking.store import uri as uris


def run(command: str, options: dict[str, Any], argv: list[str]) -> int:
    if command in ("ablate", "compare"):
        return _study(command, options, argv)
    return {"report": _report, "ui": _ui, "diagnose": _diagnose, "deliver": _deliver}[command](
        options
    )


def _without_credentials(argv: list[str], options: dict[str, Any]) -> list[str]:
    for secret in filter(None, (options.get("tracking_uri"), options.get("ray"))):
        argv = [word.replace(secret, uris.redact(secret)) for word in argv]
    return argv


def _study(command: str, options: dict[str, Any], argv: list[str]) -> int:
    began, words = time.monotonic(), ["keras-optim", *_without_credentials(argv, options)]
    requested = options.pop("backend", None)
    os.environ["KERAS_BACKEND"] = environment.choose_backend(requested)
    if options.get("workers", 1) > 1 or "ray" in options:  # Before Keras looks for devices.
        os.environ.update({**startup.SHARING, **os.environ})
    startup.load_libraries("keras_optim.studies.api")
    from keras_optim.studies.plan import loading

    if problem := options.get("problem"):
        typed = (problem, f"--problem={problem}")
        words = [w.replace(problem, loading.absolute(problem)) if w in typed else w for w in words]
    if "minutes" in options:  # Loading Keras counts too.
        options["minutes"] = max(options["minutes"] - (time.monotonic() - began) / 60, 1e-9)
    if not requested:
        words += ["--backend", os.environ["KERAS_BACKEND"]]
    result = getattr(studies, command)(**options, command=shlex.join(words))
    if options.get("dry_run"):
        print(result)
        return 0
    from keras_optim.cli import terminal
    from keras_optim.studies.report import pages

    terminal.show(result)
    print(f"\nFigure:  {result.figure_path}")
    print(f"Report:  {pages.command(result, 'report')}")
    has_own_pages = result.records.store.has_own_pages
    mlflow = next(iter(result.links().values())) if has_own_pages else pages.command(result, "ui")
    print(f"MLflow:  {mlflow}")
    return 1 if result.failures else 0


def _report(options: dict[str, Any]) -> int:
    from keras_optim.cli import terminal
    from keras_optim.studies.report import files

    paths, port = options.pop("output", []), options.pop("port", None)
    for path in paths:
        files.check_path(path)
    result = studies.load(**options)
    terminal.show(result)
    print()
    for path in paths or [Path("results", result.file_stem + suffix) for suffix in files.FORMATS]:
        print(f"Wrote {result.save(path, port)}")
    return 0


def _ui(options: dict[str, Any]) -> int:
    from keras_optim.studies.records.runs import Records
    from keras_optim.tracking import Store
    from keras_optim.tracking.store import links, server

    store = Store(options.get("tracking_uri"), create=False)
    port = options.get("port") or links.last_port(store.database)
    try:
        result = studies.Result(
            Records.find(store, options.get("experiment"), options.get("study"))
        )
        pages = result.links(port)
    except studies.StudyError:
        if "study" in options:
            raise
        with store.guarded():
            experiments = store.client.search_experiments(order_by=["last_update_time DESC"])
        named = [each for each in experiments if options.get("experiment") in (None, each.name)]
        if not named:
            raise
        pages = {"All runs": links.table(links.base(store.address, port), named[0].experiment_id)}
    text = "\n".join(f"{label}:\n  {link}" for label, link in pages.items())
    if store.has_own_pages:
        print(text)
        return 0

    print(f"Starting MLflow on {store.address} ...", flush=True)
    # The server has a session of its own, so it would outlive a closed terminal.
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.default_int_handler)
    try:
        with server.serve(store, port) as process:
            links.remember_port(store.database, port)
            print(f"{text}\nPress Ctrl-C to stop.", flush=True)
            return process.wait()
    except KeyboardInterrupt:
        return 0


def _diagnose(options: dict[str, Any]) -> int:
    from keras_optim.tracking import diagnose

    path = options.pop("output", None)
    diagnosis = diagnose(**options)
    path = diagnosis.save_figure(path or Path("results", f"diagnosis-{diagnosis.run_id[:8]}.svg"))
    print(f"Run {diagnosis.run_id}\n\n{diagnosis}\n\nFigure: {path}")
    return 0


def _deliver(options: dict[str, Any]) -> int:
    from keras_optim.tracking.store import spool

    print(f"Delivered {spool.deliver(**options):,} points.")
    return 0
