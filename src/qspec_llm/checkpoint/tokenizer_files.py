"""Gathers a tokenizer, its special tokens and its templates from the files of a model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qspec_llm.checkpoint.files import read_json, read_text
from qspec_llm.core.assets import TextAssets
from qspec_llm.core.errors import ModelError

SPACE = "\u2581"
"""How SentencePiece vocabularies spell a space."""
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_text_assets(folder: Path, config: Mapping[str, Any]) -> TextAssets:
    """Where the files disagree, the one that transformers would believe wins."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise ModelError(
            f"{path} is missing; transformers writes it from the older tokenizer files with "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
    llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    special = {}
    for key, value in ((LLAMA_TOKENS if llama else {}) | settings).items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str):
            special[key] = content

    tokenizer = read_json(path)
    try:
        if llama and tokenizer["model"].get("byte_fallback"):
            _set_leading_space(tokenizer, settings)
        _add_tokens(tokenizer, settings, special)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the tokenizer files in {folder} are malformed: {error!r:.200}") from None

    ends = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    ends = config.get("eos_token_id") if ends is None else ends
    return TextAssets(
        json.dumps(tokenizer, separators=(",", ":")),
        one_template(_templates(folder, settings.get("chat_template"))),
        special,
        tuple(i for i in (ends if isinstance(ends, list) else [ends]) if type(i) is int),
    )


def one_template(named: Mapping[str, str]) -> str | None:
    """A template that picks among named ones: tool_use when there are tools, or else default."""
    if "tool_use" not in named:
        return named.get("default")
    missing = "{{ raise_exception('the model has a template for tool use, and no default one') }}"
    # Jinja drops a template's last newline, and the first one after a tag; + keeps the indent.
    tools, plain = (named.get(n, missing).removesuffix("\n") for n in ("tool_use", "default"))
    return f"{{% if tools is not none %}}\n{tools}{{%+ else %}}\n{plain}{{%+ endif %}}"


def added_token(index: int, content: str, **flags: object) -> dict[str, Any]:
    """An entry of a tokenizer.json's added_tokens."""
    return {"id": index, "content": content} | {flag: bool(flags.get(flag)) for flag in TOKEN_FLAGS}


def _templates(folder: Path, inline: object) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if named := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return named
    if isinstance(inline, list):
        inline = {str(t.get("name")): t.get("template") for t in inline if isinstance(t, dict)}
    found = inline if isinstance(inline, dict) else {"default": inline}
    return {name: source for name, source in found.items() if isinstance(source, str)}


def _set_leading_space(tokenizer: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """For a SentencePiece vocabulary, transformers takes this from tokenizer_config.json."""
    scheme = "always" if settings.get("legacy") else "first"
    tokenizer["normalizer"] = None
    tokenizer["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": "never" if settings.get("add_prefix_space") is False else scheme,
        "split": False,
    }


def _add_tokens(
    tokenizer: dict[str, Any], settings: Mapping[str, Any], special: Mapping[str, str]
) -> None:
    """Tokens that only the settings declare must also be matched whole."""
    added = {token["content"]: token for token in tokenizer.get("added_tokens") or ()}
    for index, token in (settings.get("added_tokens_decoder") or {}).items():
        flags = {"normalized": not token.get("special")} | token
        added[token["content"]] = added_token(int(index), **flags)
    vocab = tokenizer["model"].get("vocab")
    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or ()
    for token in (*special.values(), *(extra.values() if isinstance(extra, dict) else extra)):
        content = token["content"] if isinstance(token, dict) else token
        if content in added:
            added[content]["special"] = True
        elif isinstance(vocab, dict) and content in vocab:
            added[content] = added_token(vocab[content], content, special=True)
    tokenizer["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
