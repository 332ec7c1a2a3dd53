"""What the routes know of the model: its name, its sizes and its text."""

import contextlib
import time
from typing import Self

from llguidance import LLTokenizer

from qspec_llm.chat.turns import Chat
from qspec_llm.core.errors import ModelError
from qspec_llm.engine.loop import Engine
from qspec_llm.server.errors import ApiError
from qspec_llm.text.grammar import Grammars
from qspec_llm.text.tokenizer import Tokenizer


class ServedModel:
    def __init__(self, name: str, tokenizer: Tokenizer, vocab: int, max_model_len: int) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.vocab, self.max_model_len = vocab, max_model_len
        self.created = int(time.time())
        self.chat = Chat(tokenizer)
        self.grammars = Grammars(tokenizer, vocab)
        self._tokens: LLTokenizer | None = None
        with contextlib.suppress(ModelError):
            # Built now, since building it holds the GIL and would stall every stream.
            self._tokens = self.grammars.tokens

    @classmethod
    def of(cls, name: str, engine: Engine) -> Self:
        assert engine.tokenizer is not None
        return cls(name, engine.tokenizer, engine.backend.program.vocab, engine.max_model_len)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"the model {name!r:.80} is not served here; {self.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def token_bytes(self, token: int) -> bytes:
        if self._tokens is None:
            return self.tokenizer.decode([token], skip_special_tokens=False).encode()
        return self._tokens.decode_bytes([token])

    def token_text(self, token: int) -> str:
        """OpenAI's spelling, which keeps the parts of a character apart."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
