"""The tokenizer inside a GGUF file, against llama.cpp and against the original tokenizer.json."""

import json

import pytest
import tokenizers
from helpers import harmony, tiny
from helpers.foreign_files import add_byte_pairs, llama_cpp, save_gguf
from helpers.foreign_models import sentencepiece_vocabulary
from helpers.support import PARIS, SMOL
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm.api.loading import locate
from qspec_llm.chat.prompt.template import ChatTemplate
from qspec_llm.checkpoint.gguf.file import open_gguf
from qspec_llm.checkpoint.gguf.tokenizer import SPLITS, gguf_text_assets
from qspec_llm.quantize.pipeline import builtin_text
from qspec_llm.text.tokenizer import Tokenizer

HARD = (
    " It's CamelCase, DON'T we'll 1234567 3.14 x+=(a/b);/\n\n\t  é x\u0301y 日本語 🙂!!\r\n"
    "</s> the<s>end  \n   it   "
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def read(path):
    return Tokenizer(gguf_text_assets(open_gguf(path)))


def assert_same_as_llama_cpp(path):
    text, ours = HARD + builtin_text()[:3000], read(path)
    ids = llama_cpp("tokenize", "-m", path, "--stdin", "--ids", "--no-escape", input=text.encode())
    assert ours.encode(text) == json.loads(ids)
    plain = HARD.replace("</s>", "").replace("<s>", "")
    assert ours.decode(ours.encode(plain)) == plain


@pytest.fixture(scope="module")
def greedy_vocabulary():
    """Trained with no splitting, so that any misplaced boundary changes the ids."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    inner.train_from_iterator([HARD] * 2, show_progress=False, special_tokens=["<s>", "</s>"])
    return inner


@pytest.mark.parametrize("pre", SPLITS)
def test_byte_pairs_match_llama_cpp(model, greedy_vocabulary, tmp_path, pre):
    def extra(writer):
        add_byte_pairs(writer, greedy_vocabulary, pre)

    assert_same_as_llama_cpp(save_gguf(tmp_path / "m.gguf", model, extra=extra))


@pytest.mark.parametrize("opens", [True, False])
def test_sentencepiece_matches_llama_cpp(model, tmp_path, opens):
    tokens, _ = sentencepiece_vocabulary()

    def extra(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 259)])
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_add_bos_token(opens)
        writer.add_add_eos_token(opens)
        writer.add_add_space_prefix(opens)

    assert_same_as_llama_cpp(save_gguf(tmp_path / "m.gguf", model, extra=extra))


def test_gemma_3_matches_llama_cpp(model, tmp_path):
    """Its runs of white space are tokens that are matched whole."""
    tokens = [*sentencepiece_vocabulary()[0], "\n", "\n\n", "  ", "   ", "<end_of_turn>"]

    def extra(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 264), 4, 4, 4, 4, 3])
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
        writer.add_add_space_prefix(False)

    assert_same_as_llama_cpp(path := save_gguf(tmp_path / "m.gguf", model, extra=extra))
    assert len(tokens) - 1 in read(path).eos_token_ids


def test_gemma_4_matches_llama_cpp(model, tmp_path):
    pieces, merges = sentencepiece_vocabulary()
    tokens = [*pieces, "<eos>", "<turn|>", "<|tool_response>", "<|tool_call>"]

    def extra(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (len(pieces) - 259), 1, 3, 4, 4])
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(tokens.index("<turn|>"))
        writer.add_add_bos_token(False)

    path, text = save_gguf(tmp_path / "m.gguf", model, extra=extra), " the<|tool_call>a b<eos> 🙂\n"
    ours, text = read(path), text + builtin_text()[:3000]
    ids = llama_cpp("tokenize", "-m", path, "--stdin", "--ids", "--no-escape", input=text.encode())
    assert ours.encode(text) == json.loads(ids)
    assert ours.decode(json.loads(ids), skip_special_tokens=False) == f"<s>{text}"
    assert ours.eos_token_ids == set(range(len(pieces), len(pieces) + 3))
    assert "<|tool_call>" in ours.special_tokens


def test_phi_3_under_llamas_name_matches_llama_cpp(model, tmp_path):
    tokens = [*sentencepiece_vocabulary()[0], "<|endoftext|>", "<|user|>"]

    def extra(writer):
        writer.add_name("Phi-3.5 mini")
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 261), 3, 3])
        writer.add_token_scores([-float(index) for index in range(len(tokens))])

    path, text = save_gguf(tmp_path / "m.gguf", model, extra=extra), "<|user|>\n the<|endoftext|> a"
    ids = llama_cpp("tokenize", "-m", path, "--stdin", "--ids", "--no-escape", input=text.encode())
    assert read(path).encode(text) == json.loads(ids)


@pytest.fixture(scope="module")
def smol(model, tmp_path_factory):
    original = tokenizers.Tokenizer.from_file(str(locate(SMOL) / "tokenizer.json"))
    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]

    def extra(writer):
        add_byte_pairs(writer, original, "smollm")
        writer.add_eot_token_id(7)
        writer.add_chat_template(templates)

    path = save_gguf(tmp_path_factory.mktemp("smol") / "m.gguf", model, extra=extra)
    return read(path), original


@pytest.mark.slow
@given(st.lists(st.text() | st.sampled_from(["<|im_end|>", " ", "\n", "12", "'s", " the"])))
def test_a_real_vocabulary_matches_its_tokenizer_json(smol, parts):
    ours, original = smol
    assert ours.encode("".join(parts)) == original.encode("".join(parts)).ids


def test_the_end_of_a_harmony_message_does_not_end_the_answer(model, tmp_path):
    original = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "</s>", *harmony.TAGS]
    original.train_from_iterator([HARD] * 2, show_progress=False, special_tokens=special)
    path = save_gguf(
        tmp_path / "m.gguf", model, extra=lambda writer: add_byte_pairs(writer, original, "gpt-4o")
    )
    assert read(path).eos_token_ids == {1, *map(original.token_to_id, ["<|call|>", "<|return|>"])}


@pytest.mark.slow
def test_ends_and_named_templates(smol):
    ours, original = smol
    assert ours.eos_token_ids == {1, 7, *map(original.token_to_id, ["<|im_end|>", "<|endoftext|>"])}
    template = ChatTemplate(ours.assets.chat_template, {})
    assert template.render(PARIS, None) == "default"
    assert template.render(PARIS, {"tools": []}) == "tool_use"
