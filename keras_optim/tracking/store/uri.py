"""Tracking URIs: which one applies, and how to show one without its credentials."""

import re
import urllib.parse
from pathlib import Path

DEFAULT_DATABASE = Path("mlruns/mlflow.db")
#: A server's address without its scheme, or a mistyped scheme. MLflow would make a folder of it.
_LIKE_AN_ADDRESS = re.compile(r"$|[^/\\]{2,}:|localhost(/|$)|[\w-]+(\.[\w-]+)+(/|$)|https?/")


class TrackingError(RuntimeError):
    """The store can't be used. The message holds no credentials."""


def resolve(uri: str | Path) -> str:
    """The URI in the one form that compares equal. Paths become absolute."""
    import sqlalchemy

    uri = str(uri).strip()
    if uri.startswith("sqlite:///"):
        url = sqlalchemy.make_url(uri)
    elif re.match(r"[\w+.-]+://|file:|arn:|databricks|uc:", uri) and not uri.startswith("sqlite:"):
        return uri.rstrip("/") if is_http(uri) else uri
    elif Path(uri).suffix in (".db", ".sqlite", ".sqlite3") and not uri.startswith("sqlite:"):
        url = sqlalchemy.URL.create("sqlite", database=uri)
    elif (Path(uri).expanduser() / DEFAULT_DATABASE.name).is_file():
        url = sqlalchemy.URL.create("sqlite", database=f"{uri}/{DEFAULT_DATABASE.name}")
    elif Path(uri).expanduser().is_dir() or not _LIKE_AN_ADDRESS.match(uri):
        return Path(uri).expanduser().resolve().as_uri()  # MLflow's store of plain files.
    else:
        raise TrackingError(
            f"'{redact(uri)}' is not a tracking URI. Write http://HOST:PORT for a server, or "
            "sqlite:///PATH/mlflow.db for a local store."
        )
    path = Path(url.database or "").expanduser().resolve()
    if path.is_dir():
        raise TrackingError(f"'{uri}' names a folder. Add the database's file name, mlflow.db.")
    return url.set(database=str(path)).render_as_string()


def is_http(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def is_sql(uri: str) -> bool:
    return uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))


def is_databricks(uri: str) -> bool:
    return uri.startswith("databricks")


def is_azure(uri: str) -> bool:
    return uri.startswith("azureml:")


def has_own_pages(uri: str) -> bool:
    """False for a store that only `keras-optim ui` can show."""
    return is_http(uri) or is_databricks(uri) or is_azure(uri)


def local_path(uri: str) -> Path | None:
    """The file or folder of a resolved URI."""
    from mlflow.utils.file_utils import local_file_uri_to_path

    return Path(local_file_uri_to_path(uri)) if uri.startswith("file:") else database_path(uri)


def database_path(uri: str) -> Path | None:
    """The file of a resolved SQLite URI."""
    import sqlalchemy

    return Path(sqlalchemy.make_url(uri).database or "") if uri.startswith("sqlite:") else None


def _split(uri: str) -> tuple[str, str, str, str]:
    """Scheme, user information, address and query. Passwords and queries may both hold an `@`."""
    match = re.fullmatch(r"([\w+.-]+://)?(.*?)(?:\?([\w.-]+=.*|[^@]*))?", uri, re.DOTALL)
    assert match is not None
    scheme, location, query = match.groups("")
    user, _, address = location.rpartition("@")
    if "@" in query and not re.fullmatch(r"(\[.*\]|[^:/]*)(:\d+)?(/.*)?", address):
        # That was no address: the `?` stood inside a password.
        user, _, rest = f"{location}?{query}".rpartition("@")
        address, _, query = rest.partition("?")
    return scheme, user, address, query


def redact(uri: str) -> str:
    """The address alone: user, password and query may each be a secret."""
    if uri.startswith(("sqlite:", "file:")):
        return uri
    scheme, _, address, _ = _split(uri)
    return scheme + address


def scrub(text: object, uri: str) -> str:
    """One line of a message from elsewhere, without the URI's secrets."""
    line = " ".join(str(text).split())
    if redact(uri) != uri:
        _, user, _, query = _split(uri)
        line = line.replace(uri, redact(uri))
        secrets = {*user.split(":", 1), *(pair.partition("=")[2] for pair in query.split("&"))}
        # A parser that trips over a password quotes parts of it.
        secrets |= {part for secret in secrets for part in re.split(r"[@/?#:]", secret)}
        secrets |= set(map(urllib.parse.unquote, secrets))
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            line = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", line, flags=re.I)
    return line[:400]
