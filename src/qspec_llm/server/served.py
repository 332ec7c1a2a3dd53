"""Holds the model's name, sizes and tokenizer for the routes."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

from llguidance import LLTokenizer

from qspec_llm.chat.turns import Chat
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, pages_for
from qspec_llm.engine.loop import Engine
from qspec_llm.server.embedding_model import EmbeddingModel
from qspec_llm.server.errors import ApiError, not_served
from qspec_llm.server.options import ServerOptions
from qspec_llm.text.grammar.matcher import Grammars
from qspec_llm.text.tokenizer import Tokenizer

MAX_COUNTED = 1 << 17
"""Twice max_model_len may be counted if that is more, since clients count in order to cut."""


class ModelFacts(NamedTuple):
    """These describe a model to clients. The front of a cluster does not know them."""

    family: str = "unknown"
    parameters: int = 0
    precision: str = ""
    weight_bytes: int = 0
    on_gpu: bool = False
    identity: Callable[[], str] = str

    @classmethod
    def of(
        cls, assets: ModelAssets, program: Program, precision: str, weight_bytes: int, on_gpu: bool
    ) -> Self:
        parameters = sum(rows * columns for rows, columns in program.matrices().values())
        family = assets.config["model_type"]
        return cls(family, parameters, precision, weight_bytes, on_gpu, assets.identity)


class ServedModel:
    facts = ModelFacts()

    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        vocab: int,
        max_model_len: int,
        options: EngineOptions,
        embedding: EmbeddingModel | None = None,
        generates: bool = True,
        server: ServerOptions | None = None,
    ) -> None:
        self.embedding, self.generates = embedding, generates
        server = server or ServerOptions()
        self.name, self.tokenizer = name, tokenizer
        self.names = list(dict.fromkeys([name, *(server.served_model_name or ())]))
        """A request may use any of these. Answers give the first."""
        self.vocab, self.max_model_len = vocab, max_model_len
        self.max_counted = max(MAX_COUNTED, 2 * max_model_len)
        self.sampling_defaults = (
            options.sampling_defaults(tokenizer.assets) | server.sampling_overrides()
        )
        # The last token of an answer is never written to the cache.
        cached = pages_for(options.kv_cache_tokens or max_model_len) * PAGE_TOKENS
        self.max_length = min(max_model_len, cached + 1)
        """The most tokens of a prompt and its answer that fit both the context and the cache."""
        self.created = int(time.time())
        self.chat = Chat(tokenizer, reasoning_effort=server.reasoning_effort)
        self.grammars = Grammars(tokenizer, vocab)
        self._tokens: LLTokenizer | None = None
        # Both are built now, since that holds the GIL and would stall every stream.
        _ = tokenizer.used_ids
        with contextlib.suppress(ModelError):
            self._tokens = self.grammars.tokens

    @classmethod
    def of(
        cls,
        name: str,
        engine: Engine,
        embedding: EmbeddingModel | None = None,
        generates: bool = True,
        server: ServerOptions | None = None,
    ) -> Self:
        assert engine.tokenizer is not None
        vocab = engine.backend.program.vocab
        # Where every layer has a window, a sequence may be longer than the cache.
        longest = engine.cache.size.longest
        options = replace(engine.options, kv_cache_tokens=longest, kv_cache_memory_bytes=None)
        return cls(
            name,
            engine.tokenizer,
            vocab,
            engine.max_model_len,
            options,
            embedding,
            generates,
            server,
        )

    @property
    def reasons(self) -> bool:
        """Tells whether the model can reason, which one with no chat template cannot."""
        return self.tokenizer.assets.chat_template is not None and self.chat.reasons

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            if self.embedding and name == self.embedding.name:
                raise ApiError(400, f"{name} is served only for embeddings", "model")
            raise not_served(name, self.names)

    def check_generates(self) -> None:
        if not self.generates:
            message = f"{self.name} is an embedding model with no output head; it cannot generate"
            raise ApiError(400, message, "model")

    def embedding_model(self, name: str | None) -> EmbeddingModel:
        if self.embedding is None:
            message = f"{self.name} is no embedding model; serve one with --embedding-model"
            raise ApiError(400, message, "model")
        names = self.names if self.embedding.name == self.name else [self.embedding.name]
        if name and name not in names:
            raise not_served(name, names)
        return self.embedding

    def token_bytes(self, token: int) -> bytes:
        if self._tokens is None:
            return self.tokenizer.decode([token], skip_special_tokens=False).encode()
        return self._tokens.decode_bytes([token])

    def token_text(self, token: int) -> str:
        return spelled(self.token_bytes(token))

    def is_special(self, token: int) -> bool:
        # Twice, since a decoder may drop a space at the start of a text.
        return not self.tokenizer.decode([token, token], skip_special_tokens=True)


def spelled(data: bytes) -> str:
    """Returns OpenAI's spelling of a token, which keeps the parts of a character apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
