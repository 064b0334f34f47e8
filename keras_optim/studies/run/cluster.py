"""Workers on a Ray cluster. Each is an actor, which keeps its GPU for as long as it lives."""

import contextlib
import os
import socket
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any

from keras_optim.studies.errors import StudyError, blaming
from keras_optim.studies.plan.plan import Plan
from keras_optim.studies.run import pool

#: How many more workers are asked for than there is room for, so that a cluster scales up.
_SPARE = 2


def _knock(address: str) -> None:
    """Where nothing listens, Ray would keep trying for minutes, deaf to signals."""
    if (parts := urllib.parse.urlsplit(address if "://" in address else f"//{address}")).port:
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()


def _gpus_within_reach(ray: Any) -> float | None:
    """How many GPUs the autoscaler may start, or None if it doesn't say."""
    with contextlib.suppress(Exception):  # Ray has no public call for it, nor any through a client.
        return float(ray._private.state.state.get_max_resources_from_cluster_config().get("GPU", 0))
    return None


def gpus_for_a_run(asked: float | None, on_a_node: float, within_reach: float | None) -> float:
    if asked is None:
        if not on_a_node and within_reach is None:
            advice = "To wait for one that is yet to start, give `gpus_per_run`."
            print(f"The cluster has no GPU now, so runs train on CPUs. {advice}", file=sys.stderr)
        return min(on_a_node or within_reach or 0, 1)
    if asked > on_a_node:
        if within_reach is not None and asked > within_reach:
            raise StudyError(f"A run needs {asked:g} GPUs, but a node has at most {on_a_node:g}.")
        print(f"Waiting for a node with {asked:g} GPUs.", file=sys.stderr, flush=True)
    return asked


@contextlib.contextmanager
def on_ray(plan: Plan, address: str, gpus_per_run: float | None) -> Iterator[pool.Executor]:
    """Runs come back to this process, so only it needs the store and its credentials."""
    with blaming("Importing Ray, which comes with pip install '.[ray]',"):
        import ray
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            with blaming(f"Connecting to Ray at {address}"):
                _knock(address)
                ray.init(address, logging_level="ERROR", log_to_driver=False)
            stack.callback(ray.shutdown)
        on_a_node = max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"])
        gpus = gpus_for_a_run(gpus_per_run, on_a_node, _gpus_within_reach(ray))
        # Ray leaves every GPU visible to a worker that asked for none.
        environment = pool.environment() | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
        worker = ray.remote(pool.Worker).options(
            num_cpus=1, num_gpus=gpus, runtime_env={"env_vars": environment}
        )
        packed = ray.put(pool.pack(plan))

        def wanted(up: int, requests: int) -> int:
            total = ray.cluster_resources()
            room = min(total.get("CPU", 0), total.get("GPU", 0) / gpus if gpus else requests)
            return min(requests, max(int(room), up) + _SPARE)

        def hire(_: int) -> pool.Handle:
            actor = worker.remote(packed)
            return pool.Handle(lambda x: actor.advance.remote(x).future(), lambda: ray.kill(actor))

        yield stack.enter_context(contextlib.closing(pool.Pool(hire, wanted))).execute
