"""Which ids a tokenizer has, against asking the library for each."""

import pytest
import tokenizers
from tokenizers.models import BPE, Unigram

from qspec_llm.core.assets import TextAssets
from qspec_llm.text.tokenizer import Tokenizer, UsedIds

MODELS = {
    "dense": BPE({"a": 0, "b": 1, "c": 2}, []),
    "gaps": BPE({"a": 0, "b": 3, "c": 9}, []),
    "one spelling twice": Unigram([("a", -1), ("b", -1), ("a", -2)]),
    "empty": BPE(),
}


def wrapped(inner, ends=()):
    return Tokenizer(TextAssets(inner.to_str(), None, {}, ends, {}))


@pytest.mark.parametrize("name", MODELS)
def test_every_token_is_found(name):
    inner = tokenizers.Tokenizer(MODELS[name])
    inner.add_special_tokens(["<end>", "b"])
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    expected = {i: token for i in range(20) if (token := inner.id_to_token(i)) is not None}
    assert wrapped(inner).tokens() == expected


def test_padding_and_gaps_are_unused_unless_they_end_a_text():
    vocabulary = {"a": 0, "[PAD1]": 1, "[PAD0]": 2, "b": 5, "[PAD6]": 6}
    tokenizer = wrapped(tokenizers.Tokenizer(BPE(vocabulary, [])), ends=(4,))
    assert tokenizer.used_ids == UsedIds(6, frozenset({1, 3}))
