"""Diagnoses a fit when it ends, from the points that were logged."""

import array
import contextlib
import contextvars
import sys
import threading
from collections.abc import Sequence

import numpy as np

from keras_optim.tracking.callback.runs import Run
from keras_optim.tracking.diagnosis import curves
from keras_optim.tracking.diagnosis.report import Diagnosis
from keras_optim.tracking.store.series import Point
from keras_optim.tracking.store.writer import STALL_SECONDS

#: The run tag that says what went wrong. A healthy run doesn't have it.
TAG = "diagnosis"


class Checkup:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: Each metric as [step, value, step, value, ...], or None if the diagnosis ignores it.
        self._numbers: dict[str, array.array[float] | None] = {}
        self.diagnosis: Diagnosis | None = None

    def take(self, points: Sequence[Point]) -> None:
        for key, value, _, step in points:
            if key not in self._numbers:
                self._numbers[key] = array.array("d") if curves.is_read(key) else None
            if (numbers := self._numbers[key]) is not None:
                numbers.extend((step, value))

    def conclude(self, layers: Sequence[str]) -> dict[str, str]:
        """Prints one line if something went wrong, and returns the tags for the run."""
        metrics = {
            key: curves.Curve(np.array(numbers[::2], int), np.array(numbers[1::2]))
            for key, numbers in self._numbers.items()
            if numbers
        }
        if not metrics:
            return {}
        self.diagnosis = Diagnosis.of(self._run.run_id, metrics, layers)
        tags = {curves.LAYERS_TAG: "\n".join(layers)} if layers else {}
        if first := {each.kind: each.step for each in reversed(self.diagnosis.findings)}:
            tags[TAG] = ", ".join(
                f"{kind} at step {first[kind]}" for kind in sorted(first, key=first.__getitem__)
            )
            advice = f"For the evidence and what to try: keras-optim diagnose {self._run.run_id}"
            print(f"keras-optim found: {tags[TAG]}. {advice}", file=sys.stderr)
        return tags

    def upload(self) -> None:
        """Store the figure and findings, with a timeout, since the artifact store may hang."""
        if diagnosis := self.diagnosis:
            run = self._run
            stem = "diagnosis" if run.fits == 1 else f"diagnosis_of_fit_{run.fits}"
            files = {f"{stem}.svg": diagnosis.figure()}
            files |= {f"{stem}.txt": f"{diagnosis}\n"} if diagnosis.findings else {}

            def send() -> None:
                with contextlib.suppress(Exception):
                    for name, text in files.items():
                        run.store.client.log_text(run.run_id, text, name)

            thread = threading.Thread(
                target=contextvars.copy_context().run, args=[send], daemon=True
            )
            thread.start()
            thread.join(STALL_SECONDS)
