import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm.core.assets import TextAssets
from qspec_llm.text.stream import Detokenizer, StopMatcher
from qspec_llm.text.tokenizer import Tokenizer


def sentencepiece_like():
    """Spaces join the next word and are dropped at the start; other text falls back to bytes."""
    words = ["▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {word: index for index, word in enumerate(words)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return inner


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    byte_level = request.param == "byte-level"
    inner = tiny.tokenizer().backend_tokenizer if byte_level else sentencepiece_like()
    return Tokenizer(TextAssets(inner.to_str()))


@given(prompt=st.sampled_from(["a", "b ", "a日本"]), text=st.text("ab é日😀\n", max_size=12))
def test_an_answer_comes_out_as_it_went_in(tokenizer, prompt, text):
    stream = Detokenizer(tokenizer, tokenizer.encode(prompt), True)
    pieces = [stream.push(token) for token in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert stream.flush() == ""


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_a_stop_is_found_however_the_text_is_cut(pieces, stops):
    text = "".join(pieces)
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    matcher, shown = StopMatcher(stops), ""
    for piece in pieces:
        shown += matcher.push(piece)
        assert expected.startswith(shown)
        if matcher.matched:
            break
    assert shown + matcher.flush() == expected
