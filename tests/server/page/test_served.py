"""The page against real servers, in headless Chromium."""

import re

import pytest
from helpers.page import say
from helpers.server import serve
from playwright.sync_api import expect

pytestmark = pytest.mark.networked

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


def words(text):
    """Without Markdown's marks."""
    return re.findall("[A-Za-z]+", text)


def test_a_chat_is_tinted_and_measured(page, smol):
    urls, problems = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.goto(smol.url)
    page.fill("#limit", "60")
    messages = []
    for text in ("Why is the sky blue?", "And why are sunsets red?"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        expected = smol.chat(messages, max_tokens=60)
        messages.append({"role": "assistant", "content": expected.choices[0].message.content})
        assert words(page.locator(".answer").last.text_content()) == words(messages[-1]["content"])

    drafts = expected.usage.completion_tokens_details
    accepted, rejected = drafts.accepted_prediction_tokens, drafts.rejected_prediction_tokens
    answer = page.locator(".answer").last
    assert 0 < answer.locator(".draft").count() <= accepted
    colour = "span => getComputedStyle(span).backgroundColor"
    assert (
        len({answer.locator(kind).first.evaluate(colour) for kind in (".draft", ".verifier")}) == 2
    )
    shown = int(page.text_content("#acceptance").removesuffix("%"))
    assert shown == pytest.approx(100 * accepted / (accepted + rejected), abs=0.51)
    assert int(page.text_content("#tokens")) == expected.usage.completion_tokens
    assert float(page.text_content("#speed")) > 0
    assert page.text_content("#model") == smol.name
    assert not problems and all(url.startswith(smol.url) for url in urls)

    page.fill("#temperature", "1")
    page.click("#compare")
    expect(page.locator(".verdict")).to_contain_text("identical", timeout=60_000)

    page.click("#clear")
    page.fill("#temperature", "0")
    page.uncheck("#drafts")
    say(page, messages[0]["content"])
    assert words(page.text_content(".answer")) == words(messages[1]["content"])
    assert page.locator(".answer .draft").count() == 0


@pytest.mark.slow
def test_a_comparison_gains_nothing_from_the_answer_before_it(page, tiny_model):
    """Drafts copied from an earlier answer would show a gain that no new question gets."""
    with serve(tiny_model, "--draft", "lookup", "--spec-tokens", 4) as server:
        page.goto(server.url)
        page.fill("#temperature", "1")
        page.fill("#limit", "60")
        say(page, "Tell me of the sea.")
        first = page.locator(".answer .lookup").all_text_contents()
        page.click("#compare")
        expect(page.locator(".verdict")).to_contain_text("identical", timeout=60_000)
        assert page.locator(".answer").last.locator(".lookup").all_text_contents() == first


def test_text_stays_text_behind_a_key(page, tiny_model):
    with serve(tiny_model, "--api-key", "sesame", "--served-model-name", MARKUP) as server:
        # A grammar makes the model answer in markup too.
        page.route(
            "**/chat/completions",
            lambda route: route.continue_(
                post_data=route.request.post_data_json
                | {"structured_outputs": {"choice": [MARKUP]}}
            ),
        )
        page.goto(server.url)
        expect(page.locator("#key")).to_be_focused()
        say(page, MARKUP)
        expect(page.locator("main .error")).to_have_text(re.compile("API key"))
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        for selector in (".user", ".answer", "#model"):
            expect(page.locator(selector)).to_have_text(MARKUP, timeout=60_000)
        assert (page.locator("img, main b, #model b").count(), page.title()) == (0, "QSpec")
