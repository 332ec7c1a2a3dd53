"""/v1/completions"""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from qspec_llm.core import checks
from qspec_llm.core.results import TokenLogprobs
from qspec_llm.server.bodies import CompletionBody
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Update
from qspec_llm.server.jobs import answer_form, build_job, check_prompt, sampling_params
from qspec_llm.server.served import ServedModel
from qspec_llm.server.writer import Json, Writer, finite

DEFAULT_MAX_TOKENS = 16
MAX_ECHOED = 1 << 22
"""Tokens and alternatives, over all choices."""


class CompletionWriter(Writer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        given: Any = body.prompt
        many = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts: list[str | list[int]] = given if many else [given]
        if not all(prompts):
            raise ApiError(400, "the prompt is empty", "prompt")
        # The engine takes a request for no tokens only as one to score the prompt.
        scored = body.echo and (body.logprobs is not None or body.max_tokens == 0)
        params = sampling_params(
            model,
            body,
            max_tokens=body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=(body.logprobs or 0) if scored else None,
            structured_outputs=answer_form(body),
        )
        special, ids = body.add_special_tokens is not False, []
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = model.tokenizer.encode_prompt(prompt, add_special_tokens=special)
            check_prompt(model, prompt, params, "prompt")
            ids.append(prompt)
        echoed = sum(map(len, ids)) * params.n * (1 + (body.logprobs or 0))
        if body.echo and echoed > MAX_ECHOED:
            message = f"echo would return {echoed} tokens; the limit is {MAX_ECHOED}"
            raise ApiError(400, message, "echo")
        super().__init__(model, body, build_job(model, ids, params, DEFAULT_MAX_TOKENS))
        self._echoes = (
            [p if isinstance(p, str) else detokenize(model, p) for p in prompts]
            if body.echo
            else None
        )
        self._offsets = defaultdict[int, Offsets](lambda: Offsets(model))

    def choice(self, update: Update, first: bool) -> Json:
        piece, number = update.piece, update.index // self.job.params.n
        echo = self._echoes[number] if first and self._echoes else None
        choice: Json = {"text": (echo or "") + piece.text, "logprobs": None}
        if piece.logprobs is None:
            return choice
        ids, counter = piece.token_ids, self._offsets[update.index]
        scores: Sequence[TokenLogprobs | None] = piece.logprobs
        offsets = []
        if echo is not None:
            offsets = counter.of_prompt(self.job.prompts[number], echo)
            ids = self.job.prompts[number] + ids
            scores = [*(update.prompt_logprobs or ()), *scores]
        name = self.model.token_text
        choice["logprobs"] = {
            "tokens": list(map(name, ids)),
            "token_logprobs": [
                s and finite(s[token].logprob) for token, s in zip(ids, scores, strict=True)
            ],
            # Made as they are encoded, since as objects they take several times the room.
            "top_logprobs": (
                s and {name(token): finite(entry.logprob) for token, entry in s.items()}
                for s in scores
            ),
            "text_offset": offsets + counter.of(piece.token_ids),
        }
        return choice


class Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self, model: ServedModel) -> None:
        self._model, self._at = model, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, ids: list[int]) -> list[int]:
        offsets = []
        for token in ids:
            offsets.append(self._at)
            self._at += len(self._decoder.decode(self._model.token_bytes(token)))
        return offsets

    def of_prompt(self, ids: list[int], text: str) -> list[int]:
        offsets = self.of(ids)
        # The tokenizer may have put an opening token or a space before the text.
        added, self._at = max(self._at - len(text), 0), len(text)
        return [max(offset - added, 0) for offset in offsets]


def detokenize(model: ServedModel, ids: list[int]) -> str:
    checks.integer("a token id", max(ids, default=0), 0, model.vocab - 1)
    return model.tokenizer.decode(ids, skip_special_tokens=False)
