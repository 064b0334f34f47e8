import contextlib
import os
import socket
import threading
import time
import uuid

import pytest

mlflow = pytest.importorskip("mlflow")

from matplotlib.figure import Figure  # noqa: E402

from keras_optim.studies import Result  # noqa: E402
from keras_optim.tracking import Store  # noqa: E402
from keras_optim.tracking.store import server  # noqa: E402
from tests.helpers import ROOT  # noqa: E402


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store") / "mlflow.db")


@pytest.fixture
def store(shared_store, monkeypatch):
    """The store that everything writes to by default, with an experiment for this test alone."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_store.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", uuid.uuid4().hex)
    return shared_store


@pytest.fixture(autouse=True)
def figures_only_where_they_are_saved(monkeypatch):
    """Drawing a study's figure takes longer than training most tests' studies."""
    publish = Result.publish

    def blank_unless_saved(result, folder):
        with monkeypatch.context() as patch:
            if folder is None:
                patch.setattr(Result, "figure", lambda _: Figure((0.1, 0.1)))
            publish(result, folder)

    monkeypatch.setattr(Result, "publish", blank_unless_saved)


@pytest.fixture
def children_without_tensorflow(tmp_path, monkeypatch):
    """Keras imports TensorFlow on any backend if it can, which costs each process seconds."""
    (folder := tmp_path / "hidden").mkdir()
    if os.environ["KERAS_BACKEND"] != "tensorflow":
        (folder / "tensorflow.py").write_text("raise ImportError")
    paths = filter(None, (str(folder), str(ROOT), os.environ.get("PYTHONPATH")))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


@pytest.fixture(scope="session")
def server_port(shared_store):
    """A real MLflow server on the shared store."""
    port = free_port()
    with server.serve(shared_store, port):
        yield port


class Gate:
    """A loopback relay to the server that can be "open", "down", "silent" or "busy"."""

    def __init__(self, target):
        self.state = "open"
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                upstream = socket.create_connection(("127.0.0.1", self._target))
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self._relay, args=(*pair, client), daemon=True).start()

    def _relay(self, source, sink, client):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(65536)) and self.state != "down":
                if self.state == "busy" and source is client:
                    source.sendall(b"HTTP/1.1 429 Too Many Requests\r\nContent-Length: 0\r\n")
                    source.sendall(b"Connection: close\r\n\r\n")
                    while source.recv(65536):
                        pass
                    break
                while self.state == "silent":
                    time.sleep(0.05)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.state = "down"
        self._listener.close()


@pytest.fixture
def gate(store, server_port):
    with contextlib.closing(Gate(server_port)) as gate:
        yield gate
