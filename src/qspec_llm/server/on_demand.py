"""The catalog of a server that was started for several models, or for all that are in the cache."""

import functools
import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from qspec_llm.api.draft_choice import AUTO, NONE
from qspec_llm.api.engines import choose_drafter, for_embedding
from qspec_llm.api.ready import open_ready
from qspec_llm.chat.conversation import EFFORTS
from qspec_llm.chat.turns import Chat
from qspec_llm.checkpoint.store.cache import ModelCache, model_of, resolved
from qspec_llm.checkpoint.store.entry import CacheEntry
from qspec_llm.core import checks, machine
from qspec_llm.core.assets import ModelAssets, TextAssets
from qspec_llm.core.errors import InputError, ModelError, QSpecError
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.planes import check_planes
from qspec_llm.core.pooling import POOLING, has_head
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program
from qspec_llm.models.heads import is_head
from qspec_llm.server.budget import FREE_SHARE, Allowance, allowance
from qspec_llm.server.cards import Abilities, ModelCard
from qspec_llm.server.catalog import LoadedModel, LoadPlan, Offer, Use
from qspec_llm.server.embedding_model import SECOND_MODEL_TOKENS, EmbeddingModel
from qspec_llm.server.engine_host import EngineHost
from qspec_llm.server.errors import ApiError, not_served, too_large
from qspec_llm.server.local import served_model
from qspec_llm.server.metrics import Metrics
from qspec_llm.server.options import PoolOptions, ServerOptions
from qspec_llm.server.pool import ModelPool, PoolLimits
from qspec_llm.server.served import ModelFacts
from qspec_llm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

GB = 10**9
ADVICE = "raise --memory-budget-gb, or lower --max-model-len"


class _Version(NamedTuple):
    model: ModelRef
    entry: str | None
    """The id of its entry in the cache. A checkpoint that runs where it lies has none."""
    created: int


class _PreparedModel(NamedTuple):
    assets: ModelAssets
    drafter: ModelAssets | None
    allowance: Allowance
    card: ModelCard


class OnDemand:
    """It reads the model cache at each request, and so sees what is pulled or removed meanwhile."""

    pinned: Sequence[Offer] = ()

    def __init__(
        self,
        models: Sequence[str],
        options: EngineOptions,
        server: ServerOptions,
        pool: PoolOptions,
    ) -> None:
        """Fetches and quantizes the named `models`. With none, it offers all that are cached."""
        _refuse_flags_of_one_model(options, server)
        if server.reasoning_effort is not None:
            checks.one_of("reasoning_effort", server.reasoning_effort, EFFORTS)
        self._options, self._server, self._metrics = options, server, Metrics()
        self._whole_cache = not models
        self._named = list(dict.fromkeys([*models, *filter(None, [server.embedding_model])]))
        self.label = f"{', '.join(models) or f'the models in {ModelCache().folder}'} on demand"
        self._started = time.time_ns()
        self._cards: dict[Offer, ModelCard] = {}
        self._describing = threading.Lock()
        self._unlisted: set[Offer] = set()
        for name in self._named:
            self._fetch(name)
        given = pool.memory_budget_gb
        self._budget = int(given * GB if given else FREE_SHARE * machine.free_memory())
        idle_seconds = math.inf if pool.idle_timeout is None else pool.idle_timeout
        self._limits = PoolLimits(
            self._budget, idle_seconds, options.max_num_seqs + server.max_queue
        )
        for entry in ModelCache().entries() if self._whole_cache else ():
            if model_of(entry) is None:
                message = "%s does not record its model; to serve it, run `qspec pull MODEL` once"
                log.warning(message, entry.path)
        if not self._offers():
            log.warning("The cache holds no models yet; `qspec pull MODEL` adds one")

    def open_pool(self) -> ModelPool:
        return ModelPool(self, self._limits, self._metrics)

    def names(self) -> list[str]:
        return list(self._offers())

    def cards(self) -> list[ModelCard]:
        """Leaves out what cannot run. A request that names such a model is told why."""
        cards, offers = [], self._offers().values()
        for offer in offers:
            try:
                cards.append(self._card(offer))
            except (QSpecError, OSError) as error:
                if offer not in self._unlisted and not isinstance(error, _IsDrafter):
                    log.warning("%s is not listed: %s", offer.name, error)
                self._unlisted.add(offer)
        for gone in self._cards.keys() - offers:
            self._cards.pop(gone, None)
        return cards

    def card(self, name: str | None) -> ModelCard:
        return self._card(self._offer(name, "tokenize"))

    def find(self, name: str | None, use: Use) -> Offer:
        offer = self._offer(name, use)
        if not _serves(self._card(offer), use):
            others = [card.name for card in self.cards() if _serves(card, use)]
            way_out = f"ask for {' or '.join(map(repr, others))}" if others else "none here can"
            raise ApiError(400, f"{offer.name} cannot {use}; {way_out}", "model")
        return offer

    def plan(self, offer: Offer) -> LoadPlan:
        prepared = self._prepare(offer)
        footprint = prepared.allowance.footprint
        if footprint.total_bytes > self._budget:
            raise too_large(offer.name, footprint.total_bytes, self._budget, ADVICE)
        return LoadPlan(footprint, functools.partial(self._load, prepared))

    def _fetch(self, name: str) -> None:
        """Does, for a model that the operator named, all that no client may bring about."""
        assets = self._server.load_model(name, self._options)
        check_planes(assets, build_program(assets.config), self._options.planes)
        if self._options.draft_model == AUTO and has_head(assets.config):
            choose_drafter(assets, self._options)

    def _offers(self) -> dict[str, Offer]:
        entries: dict[ModelRef, tuple[ModelRef, CacheEntry]] = {}
        for entry in ModelCache().entries():  # The newest come first, and are the ones that run.
            if model := model_of(entry):
                entries.setdefault(resolved(model), (model, entry))
        offers = {}
        for model in map(ModelRef, self._named):
            _, held = entries.pop(resolved(model), (None, None))
            offers[model.name] = self._offer_of(model, held)
        for model, entry in entries.values() if self._whole_cache else ():
            offers[_full_name(model)] = self._offer_of(model, entry)
        return offers

    def _offer_of(self, model: ModelRef, entry: CacheEntry | None) -> Offer:
        held = (entry.id, entry.origin.created) if entry else (None, 0)
        return Offer(_full_name(model), _Version(model, *held))

    def _offer(self, name: str | None, use: Use) -> Offer:
        offers = self._offers()
        if name in offers:
            return offers[name]
        if name:
            found = [full for full, offer in offers.items() if _short_name(_model(offer)) == name]
        else:
            found = [card.name for card in self.cards() if _serves(card, use)]
        if len(found) == 1 and found[0] in offers:
            return offers[found[0]]
        if name or not found:
            raise not_served(name or "", found or [card.name for card in self.cards()])
        names = " or ".join(map(repr, found))
        raise ApiError(400, f"the request names no model; ask for {names}", "model")

    def _card(self, offer: Offer) -> ModelCard:
        if card := self._cards.get(offer):
            return card
        with self._describing:  # A burst of requests reads a new model's files once.
            return self._cards.get(offer) or self._prepare(offer).card

    def _prepare(self, offer: Offer) -> _PreparedModel:
        """Reads the model's small files, and none of its weights."""
        version = offer.version
        assert isinstance(version, _Version)
        ready = open_ready(version.model)
        assets, text = ready.assets, ready.assets.text
        if is_head(assets.config):
            raise _IsDrafter(f"{offer.name} is a drafter, which cannot run alone")
        if text is None:
            raise ModelError(f"{offer.name} has no tokenizer")
        options, drafter = _with_drafter(assets, self._options_for(version.model, assets))
        program = build_program(assets.config, options.max_model_len)
        program = program.with_cache_bits(options.cache_bits)
        models = [ready, *([open_ready(drafter.name)] if drafter else [])]
        allowed = allowance(models, program, options, self._budget)
        size, on_gpu = ready.weight_bytes(options.planes), allowed.footprint.on_gpu
        facts = ModelFacts.of(assets, program, options.precision, size, on_gpu)
        if version.entry:  # The identity of a download takes reading all of it.
            facts = facts._replace(identity=functools.partial(repr, version))
        card = self._cards[offer] = ModelCard(
            name=offer.name,
            created=(version.created or self._started) // 10**9,
            max_model_len=allowed.max_model_len,
            max_length=min(allowed.max_model_len, allowed.cached_tokens + 1),
            facts=facts,
            generates=has_head(assets.config),
            embeds=EmbeddingModel.of(offer.name, assets, 0, 0) is not None,
            abilities=functools.cache(functools.partial(self._abilities, version.model)),
        )
        return _PreparedModel(assets, drafter, allowed, card)

    def _options_for(self, model: ModelRef, assets: ModelAssets) -> EngineOptions:
        """--max-model-len is for all the models, so one with a shorter context keeps its own."""
        options = replace(self._options, revision=model.revision, lora=model.lora)
        longest = options.max_model_len
        if POOLING in assets.config:
            options = for_embedding(options)
        if not has_head(assets.config):
            options = replace(options, draft="off", draft_model=None)
            longest = longest or SECOND_MODEL_TOKENS
        most = build_program(assets.config).max_positions
        return replace(options, max_model_len=longest and min(longest, most))

    def _abilities(self, model: ModelRef) -> Abilities:
        text = open_ready(model).assets.text or TextAssets("")
        defaults = self._options.sampling_defaults(text) | self._server.sampling_overrides()
        with closing(Chat(tokenizer := Tokenizer(text))) as chat:
            return Abilities.of(tokenizer, chat, defaults)

    def _load(self, prepared: _PreparedModel) -> LoadedModel:
        assets, drafter, allowed, card = prepared
        with machine.reusing_large_blocks():  # Or memory creeps up as models come and go.
            engine = Engine.load(assets, allowed.options, drafter)
        model = served_model(card.name, assets, engine, self._server)
        model.created = card.created
        model.facts = model.facts._replace(identity=card.facts.identity)
        host = EngineHost(engine, model.grammars, card.name, self._server.max_queue, self._metrics)
        return LoadedModel(model, host, engine)


class _IsDrafter(ModelError):
    """The cache holds published drafters too, so leaving one out is worth no warning."""


def _refuse_flags_of_one_model(options: EngineOptions, server: ServerOptions) -> None:
    named_drafter = options.draft_model not in (None, AUTO, NONE)
    for flag, given, way_out in (
        ("--lora", options.lora, "`qspec pull MODEL --lora ADAPTER` puts the pair in the cache"),
        ("--revision", options.revision, "`qspec pull MODEL --revision R` puts it in the cache"),
        ("--draft-model", named_drafter, "`qspec pull MODEL --draft-model NAME` attaches one"),
        ("--served-model-name", server.served_model_name, "each goes by its own name"),
        ("--chat-template", server.chat_template, "each has its own template"),
    ):
        if given:
            raise InputError(
                f"{flag} fits only one model, so name exactly one, or leave it out: {way_out}"
            )


def _with_drafter(
    assets: ModelAssets, options: EngineOptions
) -> tuple[EngineOptions, ModelAssets | None]:
    """The best drafter is used only if it is here already. Otherwise the attached one is."""

    def load(name: str) -> ModelAssets:
        return open_ready(name).assets

    try:
        return choose_drafter(assets, options, load)
    except ModelError as error:
        if not (options.draft_model == AUTO and options.draft_spec.auto):
            raise
        log.warning("%s runs without its best drafter: %s", assets.name, error)
        return choose_drafter(assets, replace(options, draft_model=None), load)


def _serves(card: ModelCard, use: Use) -> bool:
    return {"generate": card.generates, "embed": card.embeds, "tokenize": True}[use]


def _model(offer: Offer) -> ModelRef:
    assert isinstance(offer.version, _Version)
    return offer.version.model


def _full_name(model: ModelRef) -> str:
    revision = "" if model.revision in (None, "main") else f"@{model.revision}"
    return model.name + revision + (f"+{model.lora}" if model.lora else "")


def _short_name(model: ModelRef) -> str:
    def last_part(name: str) -> str:
        return name.rstrip("/").rpartition("/")[2]

    lora = model.lora and last_part(model.lora)
    return _full_name(replace(model, name=last_part(model.name), lora=lora))
