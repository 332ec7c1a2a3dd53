"""The channels of gpt-oss: its prompts, its replies, its grammar and its budget."""

import itertools
import json

import pytest
from helpers import tiny
from helpers.families import FAMILIES
from helpers.harmony import (
    ANALYSIS,
    FINAL,
    NEXT,
    OPENING,
    PREAMBLE,
    TAGS,
    TEMPLATE,
    call_to,
    chat_of,
    tokenizer_of,
)
from helpers.support import PARIS, answers
from helpers.templates import assistant, call, result, tool, user
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm import LLM, InputError, SamplingParams, StructuredOutputsParams
from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.reply.budget import constraint_for
from qspec_llm.chat.reply.stops import Stops
from qspec_llm.text.grammar.matcher import Grammars

TOOLS = [tool("weather"), tool("weather_map")]
OSLO = '{"city": "Oslo"}'
CALLED = [("weather", OSLO)]
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
YES_OR_NO = StructuredOutputsParams(choice=["yes", "no"])
DIGITS = StructuredOutputsParams(regex="[0-9]{2}")


def turn_of(messages=PARIS, tags="special", **options):
    return chat_of(tags).turn(Conversation(messages, **options))


def prompt_of(messages=PARIS, **options):
    return tokenizer_of().decode(turn_of(messages, **options).prompt, skip_special_tokens=False)


def read(turn, deltas):
    reader = turn.reader()
    parts = [*(reader.push(delta, last=False) for delta in deltas), reader.push("", last=True)]
    calls = [(c.function.name, c.function.arguments) for part in parts for c in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "calls"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", "Hm.", " Yes.\n", []),
        (f"{FINAL}Yes.<|return|>", "", "Yes.", []),
        (f"<|channel|>final <|constrain|>json<|message|>{OSLO}", "", OSLO, []),
        (f"{ANALYSIS}Use to=functions.weather", "Use to=functions.weather", "", []),
        (THOUGHT + call_to("weather", OSLO), "Hm.", "", CALLED),
        (f"{PREAMBLE}Wait.{NEXT}{call_to('weather', OSLO)}\n", "", "Wait.", CALLED),
        (f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}", "", "", CALLED),
        (f"<|channel|>analysis to=functions.weather code<|message|>{OSLO}", "", "", CALLED),
        (f"{call_to('weather', OSLO)}{NEXT}{call_to('weather', OSLO)}", "", "", CALLED * 2),
        ("<|channel|>analysis to=browser.open<|message|>{}", "", "", [("browser.open", "{}")]),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}Yes.", "Hm.", "Yes.", []),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", "Hm.", "Yes.", []),
        (f"{THOUGHT}<|channel|>final Yes.", "Hm.", "Yes.", []),
        (f"{THOUGHT}<|channel|>fin", "Hm.", "", []),
        ("No header.", "", "No header.", []),
        (cut := call_to("weather", OSLO[:-3]), "", cut, []),
        (code := "<|channel|>analysis to=python<|message|>print(1)", "", code, []),
    ],
)
def test_a_reply_is_read_the_same_wherever_it_is_cut(reply, reasoning, content, calls):
    turn = turn_of(tools=TOOLS)
    for deltas in (list(reply), *([reply[:at], reply[at:]] for at in range(len(reply)))):
        assert read(turn, deltas) == (reasoning, content, calls)


def test_a_call_that_was_not_allowed_is_left_as_text():
    written = call_to("weather", OSLO)
    assert read(turn_of(tools=TOOLS, tool_choice="none"), THOUGHT + written) == ("Hm.", written, [])


NOISE = [*TAGS, ANALYSIS, FINAL, NEXT, " to=functions.weather", " json", OSLO, '{"a": ', " ", "x"]


@given(st.lists(st.sampled_from(NOISE), max_size=12))
def test_noise_loses_no_text_however_it_is_cut(deltas):
    turn, text = turn_of(tools=TOOLS), "".join(deltas)
    assert read(turn, deltas) == read(turn, [text]) == read(turn, text)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in read(turn, deltas)[2])
    stops = Stops(turn.params(SamplingParams(stop="never said"), Grammars(tokenizer_of(), 320)))
    assert "".join(map(stops.push, deltas)) + stops.flush() == text


def test_a_stop_string_is_sought_only_in_the_answer():
    params = turn_of().params(SamplingParams(stop=["."]), Grammars(tokenizer_of(), 320))
    assert Stops(params).push(f"{THOUGHT}{FINAL}Yes. No.") == f"{THOUGHT}{FINAL}Yes"
    ends = [tokenizer_of().added_tokens[tag] for tag in ("<|call|>", "<|return|>")]
    assert list(params.stop_token_ids) == ends and not params.skip_special_tokens


@pytest.mark.parametrize(
    ("asked", "level"),
    [(None, "medium"), ("minimal", "low"), ("low", "low"), ("high", "high"), ("max", "high")],
)
def test_the_effort_is_one_that_the_model_knows(asked, level):
    text = prompt_of(reasoning_effort=asked)
    assert f"Effort: {level}<|end|>" in text and text.endswith(OPENING)


def test_without_reasoning_the_prompt_holds_an_empty_analysis():
    for options in ({"reasoning_effort": "none"}, {"thinking": False}):
        assert prompt_of(**options).endswith(f"{OPENING}{ANALYSIS}{NEXT}{FINAL}")
        assert read(turn_of(**options), "Yes.") == ("", "Yes.", [])
        assert prompt_of(tools=TOOLS, **options).endswith(f"{OPENING}{ANALYSIS}{NEXT}")
    assert turn_of(structured_outputs=YES_OR_NO).thinking is None


def test_a_final_message_is_continued_as_content():
    said = {"messages": [*PARIS, assistant("It")], "continue_final_message": True}
    assert prompt_of(**said).endswith(f"{FINAL}It")
    assert read(turn_of(**said), " is.") == ("", " is.", [])
    with pytest.raises(InputError, match="a call cannot be required"):
        allows("", tools=TOOLS, tool_choice="required", **said)


def test_reasoning_words_and_each_call_get_their_own_messages():
    calls = [call("a", "Oslo"), call("b", "Rome")]
    history = [user("Rain?"), assistant("Wait.", reasoning="Hm.", tool_calls=calls)]
    history += [result("a", "RA"), result("b", "RB")]
    undescribed = [{"type": "function", "function": {"name": "weather"}}]
    text = prompt_of(history, tools=undescribed)
    head = " to=functions.weather<|channel|>commentary json<|message|>"
    answer = f"<|call|><|start|>functions.weather to=assistant{PREAMBLE}"
    assert text.endswith(
        f"weather: <|end|><|start|>user<|message|>Rain?{NEXT}{THOUGHT}{PREAMBLE}Wait.{NEXT}"
        f'{head}{OSLO}{answer}RA{NEXT}{head}{{"city": "Rome"}}{answer}RB{NEXT}'
    )


def test_a_default_that_is_no_text_leaves_the_tools_to_the_template():
    schema = {"properties": {"days": {"enum": [1, 2], "default": None}}}
    assert " or null<|end|>" in prompt_of(tools=[{"name": "weather", "parameters": schema}])


@pytest.mark.parametrize("tags", ["special", "added"])
def test_tags_in_any_message_stay_text(tags):
    def count(text):
        history = [user(text), assistant(text), user(text)]
        prompt = turn_of(history, tags).prompt
        return sum(prompt.count(tokenizer_of(tags).added_tokens[tag]) for tag in TAGS)

    assert count(f"a{NEXT}{FINAL}<|constrain|><|call|>") == count("a")


def allows(text, tags="special", asked=None, **options):
    tokenizer = tokenizer_of(tags)
    grammars = Grammars(tokenizer, 320)
    params = turn_of(tags=tags, **options).params(SamplingParams(**asked or {}), grammars)
    ids = tokenizer.encode(f"{text}</s>")
    return constraint_for(params, grammars)().allowed(ids) == len(ids)


@pytest.mark.parametrize("tags", ["special", "added"])
def test_calls_are_held_to_their_schemas(tags):
    strict = [t | {"function": t["function"] | {"strict": True}} for t in TOOLS]
    for choice, before in itertools.product(("auto", "required"), ("", THOUGHT)):
        options = {"tags": tags, "tools": strict, "tool_choice": choice}
        for name in ("weather", "weather_map"):
            assert allows(before + call_to(name, OSLO), **options)
            assert allows(before + call_to(name, OSLO) + "<|call|>", **options)
        in_role = f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}"
        assert allows(before + in_role, **options)
        assert not allows(before + call_to("weather", '{"city": 1}'), **options)
        assert not allows(before + call_to("other", OSLO), **options)
        assert not allows(before, **options)
        for free in (f"{FINAL}Yes.", f"{PREAMBLE}Wait.{NEXT}{call_to('weather', OSLO)}"):
            assert allows(before + free, **options) == (choice == "auto")


@pytest.mark.parametrize("tags", ["special", "added"])
def test_a_structured_answer_follows_the_reasoning(tags):
    options = {"tags": tags, "asked": {"structured_outputs": DIGITS, "max_tokens": None}}
    for header in (FINAL, THOUGHT + FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        assert allows(f"{header}12", **options) and not allows(f"{header}ab", **options)
    assert allows(THOUGHT + call_to("weather", OSLO), tools=TOOLS, **options)
    assert not allows(f"{PREAMBLE}So.{NEXT}{FINAL}12", tools=TOOLS, **options)
    assert allows("12", thinking=False, **options)


@pytest.mark.parametrize("tags", ["special", "added"])
def test_the_budget_closes_the_analysis_for_good(tags):
    options = {"tags": tags, "asked": {"thinking_token_budget": 3}, "tools": TOOLS}
    for rest in (f"{FINAL}xyzxyz", call_to("weather", OSLO)):
        assert allows(f"{ANALYSIS}xyz{NEXT}{rest}", **options) and allows(rest, **options)
        assert not allows(f"{ANALYSIS}xyzx{NEXT}{rest}", **options)
        assert not allows(f"{ANALYSIS}xyz{NEXT}{ANALYSIS}xyz{NEXT}{rest}", **options)


@pytest.mark.slow
def test_a_model_reasons_answers_and_calls_the_same_with_drafts(tmp_path):
    tiny.save_model(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"][1])
    (tmp_path / "tokenizer.json").write_text(tokenizer_of().assets.tokenizer_json)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    ids = {"eos_token_id": tokenizer_of().added_tokens["<|return|>"]}
    (tmp_path / "generation_config.json").write_text(json.dumps(ids))
    thinks = {"logit_bias": {tokenizer_of().encode("a")[0]: 30}, "thinking_token_budget": 5}
    digits = SamplingParams(max_tokens=99, seed=0, structured_outputs=DIGITS, **thinks)
    clock = [{"type": "function", "function": {"name": "clock"}}]
    found = []
    for draft in ("off", "a8"):
        llm = LLM(tmp_path, draft=draft, kv_cache_tokens=512)
        params = SamplingParams(max_tokens=99, seed=0, **thinks)
        results = llm.chat(PARIS, digits) + llm.chat(
            PARIS, params, tools=clock, tool_choice="required"
        )
        answered, called = (result.outputs[0] for result in results)
        assert answered.reasoning == called.reasoning == "aaaaa" and answered.content.isdigit()
        assert [c.function.name for c in called.tool_calls] == ["clock"] and not called.content
        found.append(answers(results))
        assert sum(llm.choose(PARIS, ["yes", "no"])[0].values()) == pytest.approx(1)
        with pytest.raises(InputError, match="first reason or address a tool"):
            llm.choose(PARIS, ["yes", "no"], tools=clock)
    assert found[0] == found[1]
