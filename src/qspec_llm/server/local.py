"""A server's engines in its own process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from qspec_llm.api.engines import open_engine
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.pooling import has_head
from qspec_llm.engine.loop import Engine
from qspec_llm.server.embedding_model import EmbeddingModel, PairedHost, load_second_model
from qspec_llm.server.engine_host import EngineHost
from qspec_llm.server.host import Host
from qspec_llm.server.options import ServerOptions
from qspec_llm.server.served import ModelFacts, ServedModel


@contextmanager
def open_local(
    model: str, options: EngineOptions, server: ServerOptions
) -> Iterator[tuple[ServedModel, Callable[[], Host]]]:
    """Yields the loaded model, and the function that opens its host."""
    embedding, second = None, None
    assets = server.load_model(model, options)
    with ExitStack() as engines:
        if server.embedding_model is not None:
            # First, since the main model's cache takes the memory that is left.
            embedding, its_assets, its_options = load_second_model(server.embedding_model, options)
            second = open_engine(its_assets, its_options, must_generate=False)
            engines.callback(second.close)
        engine = open_engine(assets, options, must_generate=False)
        engines.callback(engine.close)
        served = served_model(server.name_for(model), assets, engine, server, embedding)
        yield served, lambda: host_of(served, engine, second, server.max_queue)


def served_model(
    name: str,
    assets: ModelAssets,
    engine: Engine,
    server: ServerOptions,
    embedding: EmbeddingModel | None = None,
) -> ServedModel:
    """Without a second model as `embedding`, the model itself embeds, if it can."""
    backend, options = engine.backend, engine.options
    if embedding is None:
        longest = min(engine.max_model_len, engine.cache.size.longest)
        embedding = EmbeddingModel.of(name, assets, longest, options.max_num_seqs)
    served = ServedModel.of(name, engine, embedding, has_head(assets.config), server)
    size, on_gpu = backend.weight_bytes, backend.name.startswith("cuda")
    served.facts = ModelFacts.of(assets, backend.program, options.precision, size, on_gpu)
    return served


def host_of(model: ServedModel, engine: Engine, second: Engine | None, max_queue: int) -> Host:
    """`second` is the engine of --embedding-model."""
    host = EngineHost(engine, model.grammars, model.name, max_queue)
    if second is None:
        return host
    return PairedHost(host, EngineHost(second, model.grammars, model.name, max_queue))
