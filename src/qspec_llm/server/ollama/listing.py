"""Describes the served models as Ollama's tags, ps and show do."""

import hashlib
import math
from datetime import UTC, datetime, timedelta

from qspec_llm.server.cards import Abilities, ModelCard
from qspec_llm.server.fields import Json

SPELLINGS = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
NEVER = "9999-12-31T00:00:00Z"


def running(card: ModelCard, seconds_left: float) -> Json:
    if math.isinf(seconds_left):
        return listed(card) | {"expires_at": NEVER}
    expiry = datetime.now(UTC) + timedelta(seconds=seconds_left)
    return listed(card) | {"expires_at": expiry.isoformat()}


def shown(card: ModelCard) -> Json:
    entry, abilities, family = listed(card), card.abilities(), card.facts.family
    facts = {"general.architecture": family, f"{family}.context_length": card.max_length}
    if card.facts.parameters:
        facts["general.parameter_count"] = card.facts.parameters
    defaults = abilities.sampling_defaults
    return {
        "modified_at": entry["modified_at"],
        "details": entry["details"],
        "model_info": facts,
        "capabilities": _capabilities(card, abilities),
        "template": abilities.template or "",
        "parameters": "\n".join(
            f"{SPELLINGS.get(key, key)} {value}" for key, value in defaults.items()
        ),
    }


def listed(card: ModelCard) -> Json:
    facts = card.facts
    details = {
        "parent_model": "",
        "format": "qspec",
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": _count_text(facts.parameters),
        "quantization_level": facts.precision.upper(),
    }
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": card.created_at,
        "size": facts.weight_bytes,
        "size_vram": facts.weight_bytes if facts.on_gpu else 0,
        "digest": hashlib.sha256(facts.identity().encode()).hexdigest(),
        "details": details,
        "context_length": card.max_length,
    }


def _count_text(parameters: int) -> str:
    if not parameters:
        return ""
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"


def _capabilities(card: ModelCard, abilities: Abilities) -> list[str]:
    found = {
        "completion": card.generates,
        "tools": card.generates and abilities.template is not None,
        "thinking": card.generates and abilities.reasons,
        "embedding": card.embeds,
        "insert": card.generates and abilities.fills_in,
    }
    return [name for name, has in found.items() if has]
