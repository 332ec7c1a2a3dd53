"""The page at /, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright
from server.harness import serve
from support import program

pytestmark = pytest.mark.networked

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1000, "height": 700})
    page.set_default_timeout(60_000)
    yield page
    page.close()


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")
    page.wait_for_selector("#send:text('Send')")


def test_a_chat_is_tinted_and_measured(page, smol, tmp_path):
    urls, problems = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(smol.url)
    page.fill("#limit", "60")
    messages = []
    for text in ("Why is the sky blue?", "And why are sunsets red?"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        expected = smol.chat(messages, max_tokens=60)
        messages.append({"role": "assistant", "content": expected.choices[0].message.content})
        assert page.locator(".answer").last.text_content() == messages[-1]["content"]
    page.screenshot(path=tmp_path / "page.png")

    drafts = expected.usage.completion_tokens_details
    kept, lost = drafts.accepted_prediction_tokens, drafts.rejected_prediction_tokens
    answer = page.locator(".answer").last
    assert answer.locator(".draft").count() == kept > 0
    colour = "span => getComputedStyle(span).backgroundColor"
    assert (
        len({answer.locator(kind).first.evaluate(colour) for kind in (".draft", ".verifier")}) == 2
    )
    shown = int(page.text_content("#acceptance").removesuffix("%"))
    assert shown == pytest.approx(100 * kept / (kept + lost), abs=0.51)
    assert int(page.text_content("#tokens")) == expected.usage.completion_tokens
    assert float(page.text_content("#speed")) > 0
    assert page.text_content("#model") == smol.name
    assert not problems and all(url.startswith(smol.url) for url in urls)

    page.click("#clear")
    page.uncheck("#drafts")
    say(page, messages[0]["content"])
    assert page.text_content(".answer") == messages[1]["content"]
    assert page.locator(".answer .draft").count() == 0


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
        say(page, "Hello")
        expect(page.locator(".error")).to_have_text(re.compile("API key"))
        page.fill("#key", "sesame")
        say(page, MARKUP)
        for selector in (".user", ".answer", "#model"):
            expect(page.locator(selector).last).to_have_text(MARKUP)
        assert (page.locator("img, main b, #model b").count(), page.title()) == (0, "QSpec")
