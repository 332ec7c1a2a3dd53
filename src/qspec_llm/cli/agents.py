"""How each coding agent is pointed at a server for one run, with none of its own files changed."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qspec_llm.core.errors import InputError

PROVIDER = "qspec"
KEY_VARIABLE = "QSPEC_LAUNCH_KEY"
WAIT_MILLISECONDS = 3_600_000
"""An agent waits this long for an answer, since a CPU may prefill a long prompt for minutes."""
ANSWER_SHARE = 4
MAX_ANSWER_TOKENS = 32_000
OPENCODE_SETTINGS = "OPENCODE_CONFIG_CONTENT"
CLAUDE_CLOUDS = (
    *("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY"),
    *("ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"),
)
"""A user who has chosen one of these would have the conversation sent there."""


class AgentTarget(NamedTuple):
    url: str
    key: str
    model: str
    context: int
    folder: Path
    """It is private, and is removed after the run."""

    @property
    def max_answer(self) -> int:
        """Agents keep this much of the context free, and compact a conversation that nears it."""
        return min(self.context // ANSWER_SHARE, MAX_ANSWER_TOKENS)


class AgentSettings(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def _claude(target: AgentTarget) -> AgentSettings:
    roles = (
        "",
        "DEFAULT_OPUS_",
        "DEFAULT_SONNET_",
        "DEFAULT_HAIKU_",
        "DEFAULT_FABLE_",
        "SMALL_FAST_",
    )
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        # Unlike an API key, a token needs no approval, which Claude Code would store.
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_API_KEY": "",
        **{f"ANTHROPIC_{role}MODEL": target.model for role in roles},
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in CLAUDE_CLOUDS},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.max_answer),
        # Or it takes the token for an account with a longer context, and rewrites the user's model.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        # That line opens the prompt and varies, so nothing after it would be found in the cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "API_TIMEOUT_MS": str(WAIT_MILLISECONDS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(WAIT_MILLISECONDS),
    }
    # The `env` of the user's settings overrides the environment, and only this file overrides that.
    (path := target.folder / "settings.json").write_text(json.dumps({"env": environment}))
    return AgentSettings(["--settings", str(path)], environment)


def _codex(target: AgentTarget) -> AgentSettings:
    provider = f"model_providers.{PROVIDER}"
    overrides = {
        "model": target.model,
        "model_provider": PROVIDER,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.max_answer,
        f"{provider}.name": "QSpec",
        f"{provider}.base_url": f"{target.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": KEY_VARIABLE,
        f"{provider}.stream_idle_timeout_ms": WAIT_MILLISECONDS,
    }
    # The values are TOML, which spells strings and numbers as JSON does.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in overrides.items())
    return AgentSettings(
        [word for pair in pairs for word in ("-c", pair)], {KEY_VARIABLE: target.key}
    )


def _opencode(target: AgentTarget) -> AgentSettings:
    given, model = _inline_opencode_settings(), f"{PROVIDER}/{target.model}"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "QSpec",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key, "timeout": False},
        "models": {
            target.model: {"limit": {"context": target.context, "output": target.max_answer}}
        },
    }
    ours = {
        "provider": given.get("provider", {}) | {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": model,
        "small_model": model,
    }
    return AgentSettings([], {OPENCODE_SETTINGS: json.dumps(given | ours)})


def _inline_opencode_settings() -> dict[str, Any]:
    try:
        return dict(json.loads(os.environ.get(OPENCODE_SETTINGS) or "{}"))
    except (TypeError, ValueError):
        raise InputError(
            f"{OPENCODE_SETTINGS} must be a plain JSON object, so that the server can be added to "
            "it; correct it, or unset it"
        ) from None


class Agent(NamedTuple):
    package: str
    """npm installs it by this name."""
    settings: Callable[[AgentTarget], AgentSettings]


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
