"""Rebuilds a tokenizer.json, the special tokens and the templates from a GGUF file's metadata."""

import json
from typing import Any

from qspec_llm.checkpoint import sampling_defaults
from qspec_llm.checkpoint.gguf.file import GgufFile
from qspec_llm.checkpoint.hf.tokenizer_files import SPACE, added_token, one_template, piece_decoder
from qspec_llm.core.assets import TextAssets
from qspec_llm.core.errors import ModelError

MODELS = ("llama", "gpt2", "gemma4")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
PREFIX = "tokenizer.ggml."
SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
END_MARKS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
)
"""A file has no generation_config.json, so these end an answer wherever they are marked special."""
MAX_PIECE = 256
"""Longer SentencePiece tokens are not searched for merges."""
Merges = list[tuple[str, str]]

_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: int, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{signs}|{_SPACES}"


def _by_case(digits: int, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


LLAMA3, QWEN2 = ("llama-bpe", "llama3", "llama-v3", "lfm2"), ("qwen2", "deepseek-r1-qwen")
SPLITS = {
    **dict.fromkeys((*LLAMA3, "dbrx", "smaug-bpe"), (_by_letters(3),)),
    **dict.fromkeys(QWEN2, (_by_letters(1),)),
    "qwen35": (_by_letters(1, r"\p{L}\p{M}"),),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    "tekken": (_by_case(1, ""),),
    "gpt-4o": (_by_case(3, f"{_SUFFIX}?"),),
    "gpt-2": (_GPT2,),
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
}
"""A file names its pre-tokenizer; these are the patterns that split text for each name."""


def gguf_text_assets(file: GgufFile) -> TextAssets:
    tokens = _list(file, "tokens", str)
    kinds = _list(file, "token_type", int, [NORMAL] * len(tokens))
    # Should a token repeat, its first id is the one that text maps to.
    vocab = {token: index for index, token in reversed(list(enumerate(tokens)))}
    model, pre = file.field(f"{PREFIX}model", str), file.field(f"{PREFIX}pre", str, "default")
    if model not in MODELS:
        raise ModelError(
            f"the tokenizer model {model!r:.80} of {file.path} is not supported; "
            f"QSpec reads: {', '.join(MODELS)}"
        )
    if model == "gemma4":
        kinds = _gemma4_kinds(tokens, kinds)
    pieces = model == "llama"
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if pieces else {}
    ids = {
        name: index
        for name in (*SPECIAL.values(), "eot", "eom")
        if (index := file.field(f"{PREFIX}{name}_token_id", int, defaults.get(name, -1))) >= 0
        and index < len(tokens)
    }
    special = {f"{name}_token": tokens[ids[key]] for name, key in SPECIAL.items() if key in ids}
    if model == "gpt2":
        tokenizer = _byte_pairs(file, vocab, pre)
    elif pieces:
        leading_space = file.field(f"{PREFIX}add_space_prefix", bool, True)
        tokenizer = _pieces(vocab, _merges_by_score(file, vocab), special, leading_space)
    else:
        tokenizer = _pieces(vocab, _listed_merges(file, vocab), special, leading_space=False)

    # Phi-3's markers swallow the white space after them. Some files of it say that they are Llama.
    family = f"{file.fields['general.architecture']} {file.fields.get('general.name')}".lower()
    strips = pieces and ("phi3" in family or "phi-3" in family)
    tokenizer["added_tokens"] = [
        added_token(
            index,
            token,
            special=kind != USER_DEFINED or token in END_MARKS,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token and vocab[token] == index
    ]
    opens = file.field(f"{PREFIX}add_bos_token", bool, pieces or pre in (*LLAMA3, "tekken"))
    opens = opens or model == "gemma4"  # As in llama.cpp: early files wrongly say that it does not.
    closes = file.field(f"{PREFIX}add_eos_token", bool, False)
    first = {special["bos_token"]: ids["bos"]} if opens and "bos" in ids else {}
    last = {special["eos_token"]: ids["eos"]} if closes and "eos" in ids else {}
    if first or last:
        tokenizer["post_processor"] = _between(first, last)

    ends = [ids[name] for name in ("eos", "eot", "eom") if name in ids]
    ends += [vocab[mark] for mark in END_MARKS if mark in vocab and kinds[vocab[mark]] != NORMAL]
    if "<|return|>" in vocab and "<|call|>" in vocab:  # In harmony, another message follows this.
        ends = [end for end in ends if tokens[end] != "<|end|>"]
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    named = {name: file.field(key, str) for name, key in keys.items() if key in file.fields}
    banned = {name: file.fields.get(PREFIX + name) for name in sampling_defaults.SUPPRESSING}
    return TextAssets(
        json.dumps(tokenizer),
        one_template(named),
        special,
        tuple(sorted({*ends})),
        sampling_defaults.from_gguf(file.fields, file.path),
        **sampling_defaults.suppressed_tokens(banned, len(tokens), file.path),
    )


def _list(file: GgufFile, name: str, kind: type, like: list[Any] | None = None) -> list[Any]:
    """With `like`, the list is optional and must be as long."""
    values: list[Any] = file.field(PREFIX + name, list, like)
    if (values and type(values[0]) is not kind) or (like is not None and len(like) != len(values)):
        raise ModelError(f"in {file.path}, {PREFIX}{name} has the wrong type or length")
    return values


def _gemma4_kinds(tokens: list[str], kinds: list[int]) -> list[int]:
    """Its files call some markers plain text. In its own tokenizer all of them are special."""
    return [
        CONTROL if kind == USER_DEFINED or token in END_MARKS else kind
        for token, kind in zip(tokens, kinds, strict=True)
    ]


def _listed_merges(file: GgufFile, vocab: dict[str, int]) -> Merges:
    pairs = (merge.partition(" ")[::2] for merge in _list(file, "merges", str))
    return [(a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab]


def _byte_pairs(file: GgufFile, vocab: dict[str, int], pre: str) -> dict[str, Any]:
    if pre not in SPLITS:
        raise ModelError(
            f"the pre-tokenizer {pre!r:.80} of {file.path} is not supported; "
            f"QSpec reads: {', '.join(SPLITS)}"
        )
    merges = _listed_merges(file, vocab)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in SPLITS[pre]
    ]
    as_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    # SmolLM3 has Llama 3's tokenizer, though its files name another with the same splits.
    whole_words = pre in (*LLAMA3, "tekken") or file.fields["general.architecture"] == "smollm3"
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": whole_words},
        "normalizer": {"type": "NFC"} if pre in (*QWEN2, "qwen35") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
    }


def _merges_by_score(file: GgufFile, vocab: dict[str, int]) -> Merges:
    """SentencePiece joins whichever neighbours make the best-scored token: ranked merges."""
    scores = _list(file, "scores", float, [0.0] * len(file.fields[f"{PREFIX}tokens"]))
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: (-scores[vocab[token]], vocab[token]))
        if len(token) <= MAX_PIECE
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _pieces(
    vocab: dict[str, int], merges: Merges, special: dict[str, str], leading_space: bool
) -> dict[str, Any]:
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    if leading_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    return {
        "model": model | {"unk_token": special.get("unk_token"), "fuse_unk": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": piece_decoder(leading_space),
    }


def _between(first: dict[str, int], last: dict[str, int]) -> dict[str, Any]:
    """The step that puts tokens around a plain prompt."""
    parts = [
        *({"SpecialToken": {"id": token, "type_id": 0}} for token in first),
        {"Sequence": {"id": "A", "type_id": 0}},
        *({"SpecialToken": {"id": token, "type_id": 0}} for token in last),
    ]
    return {
        "type": "TemplateProcessing",
        "single": parts,
        "pair": [*parts, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            token: {"id": token, "ids": [index], "tokens": [token]}
            for token, index in (first | last).items()
        },
    }
