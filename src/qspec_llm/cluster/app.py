"""The Serve application. A config file names `qspec_llm.cluster.app:build` as its import path."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.config import AutoscalingConfig
from ray.serve.handle import DeploymentHandle

from qspec_llm.cluster import MAX_REPLICAS, resources
from qspec_llm.cluster.host import ClusterHost
from qspec_llm.cluster.model import SharedModel
from qspec_llm.cluster.replica import Replica
from qspec_llm.cluster.runtime import listen_on_node_address
from qspec_llm.core import checks
from qspec_llm.core.assets import TextAssets
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.pooling import has_head
from qspec_llm.server.app import build_app
from qspec_llm.server.catalog import OneModel
from qspec_llm.server.embedding_model import EmbeddingModel, load_second_model
from qspec_llm.server.options import ServerOptions, api_keys
from qspec_llm.server.pool import ModelPool
from qspec_llm.server.served import ServedModel
from qspec_llm.text.tokenizer import Tokenizer

HEALTH_SECONDS = 2
"""The time between Serve's checks, and so until it starts to replace a dead replica."""
UNLIMITED = 1 << 20
"""Serve's limit on requests at once. Each engine has its own limit, and answers 429."""


@dataclass(frozen=True)
class Service:
    """All that the front and the replicas are made from."""

    name: str
    model: SharedModel
    text: TextAssets
    server: ServerOptions
    generates: bool
    embedding: EmbeddingModel | None
    second: SharedModel | None
    """The embedding model, if it is a second one. Each replica loads both."""

    @classmethod
    def of(cls, model: str, options: EngineOptions, server: ServerOptions) -> "Service":
        assets = server.load_model(model, options)
        assert assets.text is not None
        shared = SharedModel.of(model, assets, options)
        name, second = server.name_for(model), None
        if server.embedding_model is None:
            embedding = EmbeddingModel.of(name, assets, shared.max_model_len, options.max_num_seqs)
        else:
            embedding, its_assets, its_options = load_second_model(server.embedding_model, options)
            second = SharedModel.of(server.embedding_model, its_assets, its_options)
        return cls(name, shared, assets.text, server, has_head(assets.config), embedding, second)

    def replicas(self, **options: Any) -> serve.Application:
        deployment = serve.deployment(
            Replica,
            ray_actor_options=resources.actor_options(self.model.options),
            request_router_config={"request_router_class": "qspec_llm.cluster.router.PrefixRouter"},
            health_check_period_s=HEALTH_SECONDS,
            **self.common_options() | options,
        )
        return deployment.bind(self.model, self.second, self.name, self.server.max_queue)

    def common_options(self) -> dict[str, Any]:
        return {
            "max_ongoing_requests": UNLIMITED,
            "graceful_shutdown_timeout_s": self.server.shutdown_timeout,
            "logging_config": {"enable_access_log": False},
        }

    def served_model(self) -> ServedModel:
        longest = self.model.max_model_len
        tokenizer = Tokenizer(self.text, longest)
        return ServedModel(
            self.name,
            tokenizer,
            self.model.vocab,
            longest,
            self.model.options,
            self.embedding,
            self.generates,
            self.server,
        )

    def host(self, replicas: DeploymentHandle[Any]) -> ClusterHost:
        return ClusterHost(replicas, self.name, self.server.replica_timeout)


class Front:
    """The routes, behind Serve's proxies."""

    def __init__(self, service: Service, replicas: DeploymentHandle[Any]) -> None:
        listen_on_node_address()
        self._service, self._replicas = service, replicas

    def __serve_build_asgi_app__(self) -> FastAPI:
        keys = api_keys()  # Not an argument, since Serve writes those to its logs.
        service = self._service
        catalog = OneModel(service.served_model(), lambda: service.host(self._replicas))
        return build_app(ModelPool(catalog), keys, service.server.allowed_origins)


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are `model`, `replicas` or `autoscaling`, and the engine's and server's options."""
    engine, server = ([f.name for f in fields(kind)] for kind in (EngineOptions, ServerOptions))
    known = ["model", "replicas", "autoscaling", *server, *engine]
    if unknown := sorted(args.keys() - known):
        raise InputError(f"unknown argument {unknown[0]}; the arguments are {', '.join(known)}")
    if not isinstance(model := args.get("model"), str):
        raise InputError(f"the argument model must be a hub id or a path, got {model!r:.80}")
    options = EngineOptions(**{name: args[name] for name in engine if name in args})
    settings = ServerOptions(**{name: args[name] for name in server if name in args})
    most, scaling = _scaling(args, options)
    # No check for room here: such a cluster may grow machines for the replicas that it lacks.
    service = Service.of(model, resources.share(options, most), settings)
    front: serve.Deployment = serve.deployment(
        serve.ingress()(Front), ray_actor_options={"num_cpus": 0}, **service.common_options()
    )
    return front.bind(service, service.replicas(**scaling))


def _scaling(args: Mapping[str, Any], options: EngineOptions) -> tuple[int, dict[str, Any]]:
    """Returns the most replicas that there will be, and the options that tell Serve so."""
    if "autoscaling" not in args:
        count = checks.integer("replicas", args.get("replicas", 1), 1, MAX_REPLICAS)
        return count, {"num_replicas": count}
    given = args["autoscaling"]
    if "replicas" in args or not isinstance(given, Mapping):
        raise InputError("give either replicas, a number, or autoscaling, a mapping")
    if unknown := sorted(given.keys() - AutoscalingConfig.model_fields.keys()):
        raise InputError(f"autoscaling has no setting {unknown[0]}")
    # By default, a replica is added when requests begin to queue. Serve counts the feed as one.
    config = AutoscalingConfig(**{"target_ongoing_requests": options.max_num_seqs + 1, **given})
    return config.max_replicas, {"autoscaling_config": config}
