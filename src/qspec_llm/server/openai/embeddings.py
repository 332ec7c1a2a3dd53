"""Answers /v1/embeddings."""

import asyncio
import base64
import time
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import Request, Response
from pydantic import Field
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from qspec_llm.api.requests import prompt_list
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats
from qspec_llm.engine.embedding import Embedder
from qspec_llm.server.answer import while_connected
from qspec_llm.server.bodies import ModelBody, Texts, TokenIds
from qspec_llm.server.catalog import LoadedModel
from qspec_llm.server.errors import TOO_LONG, ApiError
from qspec_llm.server.fields import Json, Many
from qspec_llm.server.guard import LOG_NOTES, client_salt
from qspec_llm.server.host import Job
from qspec_llm.server.routing import claim_of
from qspec_llm.text.tokenizer import PromptTooLong

INPUTS = Field(max_length=2048)
MAX_TOKENS = 300_000
"""The most tokens over all inputs. Both limits are OpenAI's, by which clients size batches."""
MAX_VALUES = 1 << 22
"""The most values over all vectors, since an answer is held until it has been read."""
FOREIGN_IDS = (
    "input holds token ids, which may be another tokenizer's: LangChain sends tiktoken's unless "
    "OpenAIEmbeddings has check_embedding_ctx_length=False. Send text, or set input_is_token_ids "
    "to true if the ids are this model's"
)


class EmbeddingBody(ModelBody):
    IGNORED: ClassVar[tuple[str, ...]] = ("user",)
    NEUTRAL: ClassVar[Json] = {
        "add_special_tokens": True,
        "embd_normalize": 2,
        "embed_dtype": "float32",
        "endianness": lambda order: order in ("native", "little"),
        "input_type": None,
        "instruction": None,
        "messages": None,
        "normalize": None,
        "truncate_prompt_tokens": None,
        "use_activation": None,
    }
    ALIASES: ClassVar[dict[str, str]] = {"content": "input", "output_dimension": "dimensions"}
    input: str | TokenIds | Annotated[Texts, INPUTS] | Annotated[Many[TokenIds], INPUTS]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_is_token_ids: bool = Field(False, description="Arrays of integers are this model's ids.")
    prompt_name: str | None = Field(None, description="One of the model's instructions: query.")


class Embeddings(Response):
    def __init__(self, loaded: LoadedModel, request: Request, body: EmbeddingBody) -> None:
        super().__init__()
        model, embedder = loaded.model.embedding, loaded.embedder
        assert model is not None and embedder is not None
        self.model, self.load_seconds = model, claim_of(request).load_seconds
        self.start, self._salt = time.perf_counter(), client_salt(request, body.cache_salt)
        self._host, self._base64 = loaded.host, body.encoding_format == "base64"
        self._params = embedder.params(body.dimensions, body.prompt_name)
        inputs = prompt_list(body.input or "")
        if not (body.input_is_token_ids or all(isinstance(text, str) for text in inputs)):
            raise ApiError(400, FOREIGN_IDS, "input")
        values = len(inputs) * (self._params.dimensions or model.pooling.width)
        if values > MAX_VALUES:
            message = f"the answer would hold {values} values; the limit is {MAX_VALUES}"
            raise ApiError(400, message, "input")
        self._prompts: list[list[int]] = []
        self.tokens = 0
        for index, text in enumerate(inputs):
            self._prompts.append(self._encode(embedder, text, body.prompt_name, index))
            self.tokens += len(self._prompts[-1])
            if self.tokens > MAX_TOKENS:
                message = f"the inputs together have more than the limit of {MAX_TOKENS} tokens"
                raise ApiError(400, message, "input")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[LOG_NOTES].update(inputs=len(self._prompts), prompt_tokens=self.tokens)
        await while_connected(self._run(scope, receive, send), receive)

    def _encode(self, embedder: Embedder, text: Any, name: str | None, index: int) -> list[int]:
        try:
            ids = embedder.encode(text, name)
            if len(ids) > (most := self.model.max_model_len):
                raise PromptTooLong(f"the text has {len(ids)} tokens; max_model_len is {most}")
        except InputError as error:
            code = TOO_LONG if isinstance(error, PromptTooLong) else None
            raise ApiError(400, f"input {index}: {error}", "input", code) from None
        return ids

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        vectors: dict[int, Floats] = {}
        # A batch at a time, so that a query never queues behind a whole library.
        for start in range(0, len(self._prompts), size := self.model.max_num_seqs):
            job = Job(
                self._prompts[start : start + size],
                self._params,
                moved=start > 0,
                cache_salt=self._salt,
            )
            async with aclosing(self._host.generate(job)) as batches:
                async for updates in batches:
                    for update in updates:
                        vectors[start + update.index] = np.array(update.delta.embedding, "<f4")
        ordered = [vectors[index] for index in range(len(self._prompts))]
        body = await asyncio.to_thread(lambda: to_json(self.written(ordered)))
        await Response(body, media_type="application/json")(scope, receive, send)

    def written(self, vectors: list[Floats]) -> Json:
        def encoded(vector: Floats) -> object:
            return base64.b64encode(vector.tobytes()).decode() if self._base64 else vector.tolist()

        # Made as they are encoded, since as objects they take eight times the room.
        data = (
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(vectors)
        )
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return {"object": "list", "data": data, "model": self.model.name, "usage": usage}
