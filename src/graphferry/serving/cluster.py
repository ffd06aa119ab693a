"""A saved engine on Ray: as replicas of the service, and as a predictor for Ray Data."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import graphferry as gf
from graphferry.engine_file import EngineFile
from graphferry.examples import Arrays, Example
from graphferry.files import StrPath
from graphferry.opening import is_engine_file
from graphferry.serving.app import Settings, create_app
from graphferry.serving.batching import rows, run_together
from graphferry.serving.independence import check_rows

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # Ray is imported only below, and its processes inherit this.

_CHECKED_ROWS = 4


def start(address: str | None = None, **options: Any) -> None:
    """Joins the cluster at `address` or RAY_ADDRESS, or starts one that stays on loopback. Options go to `ray.init`."""
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        # Despite its name this holds on Linux too. Without it Ray finds the interface that leads out, and binds that.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    if address != "local":
        ray.init(address, **options)
        return
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # The variable comes too late if the caller imported Ray first.
    # Even with the dashboard and usage statistics off, Ray's API server asks the clouds' metadata addresses where it
    # runs, and no option leaves that server out. The search for TPUs may ask them too.
    resources = {"TPU": 0, **options.pop("resources", {})}
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init("local", include_dashboard=False, resources=resources, **options)


def deployment(
    engine: StrPath,
    name: str,
    replicas: int = 1,
    *,
    example: Example | None = None,
    threads: int = 1,
    gpus: float = 0,
    local: bool = True,
    **limits: int,
) -> Any:
    """An application for `ray.serve.run`. Each replica is what `graphferry serve` is, with the same `limits`."""
    from ray import serve

    path = _engine_path(engine)
    settings = Settings(name, token=os.environ.get("GRAPHFERRY_TOKEN"), local=local, **limits)

    def replica() -> Any:
        _keep_replica_on_loopback()
        return create_app(gf.load_engine(path, threads=threads), settings, example)

    return serve.deployment(
        serve.ingress(replica)(),
        name=name,
        num_replicas=replicas,
        max_ongoing_requests=settings.max_queue,
        max_queued_requests=settings.max_queue,
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
    ).bind()


def _keep_replica_on_loopback() -> None:
    """Ray gives each replica a gRPC port on every interface, even in a local cluster, and has no option for it."""
    import ray
    from ray._common.network_utils import build_address, is_localhost
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    if is_localhost(host := ray.util.get_node_ip_address()):
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, build_address(host, 0))


def predictor(engine: StrPath, threads: int = 1) -> type:
    """A class for `Dataset.map_batches`. It reads a column for each input, and adds one for each output."""
    path = _engine_path(engine)

    class Predictor(_Predictor):
        def __init__(self) -> None:
            super().__init__(gf.load_engine(path, threads=threads))

    return Predictor


def _engine_path(engine: StrPath) -> Path:
    if not is_engine_file(engine):
        raise gf.InputError(f"workers load a .gfe file; build it once with `graphferry convert {engine} model.gfe`")
    EngineFile(engine)  # A missing or damaged file is reported here, and not by each worker in turn.
    return Path(engine).absolute()


class _Predictor:
    """Each row gets the outputs that it would get alone, however Ray cuts the batches."""

    def __init__(self, engine: gf.Engine) -> None:
        self._engine = engine
        self._independent: bool | None = None

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
        if missing := [spec.name for spec in self._engine.inputs if spec.name not in batch]:
            raise gf.InputError(f"no column is named after the input {missing[0]!r}; the columns are {list(batch)}")
        if taken := [spec.name for spec in self._engine.outputs if spec.name in batch]:
            raise gf.InputError(f"the output {taken[0]!r} would replace the column of that name; rename the column")
        columns = {spec.name: batch[spec.name] for spec in self._engine.inputs}
        singles = [{name: _dense(x[n : n + 1]) for name, x in columns.items()} for n in range(rows(columns))]
        alike = len({tuple(x.shape for x in single.values()) for single in singles}) == 1
        # The inputs go back as tensors too, because Ray would pickle a column of nested lists.
        if alike and self._can_batch(inputs := {name: _dense(x) for name, x in columns.items()}):
            return {**batch, **inputs, **run_together(self._engine.run, [inputs])[0]}
        results = [single | run_together(self._engine.run, [single])[0] for single in singles]
        names = [spec.name for spec in (*self._engine.inputs, *self._engine.outputs)]
        return {**batch, **{name: [own[name][0] for own in results] for name in names}}

    def _can_batch(self, inputs: Arrays) -> bool:
        if self._independent is None:
            self._engine.run({name: x[:1] for name, x in inputs.items()})  # Bad data is an error, and no verdict.
            try:
                check_rows(self._engine, inputs, _CHECKED_ROWS)
                self._independent = True
            except gf.InputError as error:
                warnings.warn(f"rows run one at a time, because {error}", stacklevel=1)
                self._independent = False
        return self._independent


def _dense(cells: np.ndarray) -> np.ndarray:
    """Parquet's lists arrive as arrays of arrays."""
    nested = cells.dtype == object and cells.size and isinstance(cells.flat[0], np.ndarray)
    return np.stack([_dense(cell) for cell in cells]) if nested else cells
