import contextlib
import re
from collections.abc import Iterator

LIMITS = {"runs": 50_000, "arms": 100, "learning rates": 100, "settings": 1000, "workers": 256}
LIMITS |= {"steps in a run": 5_000_000}


class StudyError(ValueError):
    """A study can't start or be read. The message is one line that names the cause."""


def check_limit(count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise StudyError(f"{count:,} {what} are more than the limit of {LIMITS[what]:,} {what}.")


def summarize(error: BaseException) -> str:
    """One line, without the colours and tracebacks that Keras and TensorFlow put in messages."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    if "in user code:" in text:
        text = re.split(r"\n\s+(?=\w+(?:Error|Exception): )", text)[-1]
    return f"{type(error).__name__}: {' '.join(text.split())}"[:600]


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report whatever the user's code raises as a `StudyError`."""
    try:
        yield
    except StudyError:
        raise
    except Exception as error:
        raise StudyError(f"{what} failed with {summarize(error)}") from error
