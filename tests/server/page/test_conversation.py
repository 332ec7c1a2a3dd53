"""What the page keeps and sends through retries, stops and reloads, in headless Chromium."""

import re

import pytest
from helpers.page import questions, say, sent, start, wait
from helpers.page_server import Reply
from playwright.sync_api import expect

pytestmark = pytest.mark.networked


@pytest.mark.parametrize("control", ["Retry", "Compare"])
def test_an_answer_stays_until_there_is_a_whole_new_one(page, server, control):
    def press(*replies):
        server.replies += replies
        page.get_by_role("button", name=control).click()

    server.replies += [Reply("Old")]
    say(page, "One")
    press(Reply("Half", ending="hang"))
    expect(page.locator(".answer")).to_have_text(["Old", "Half"])
    page.keyboard.press("Escape")
    expect(page.locator(".answer")).to_have_text(["Old"])
    press(*[Reply("New")] * (control == "Compare"), Reply("Half", ending="error"))
    expect(page.get_by_role("alert")).to_contain_text("The earlier answer stays")
    press(Reply("Half", ending="hang"))
    expect(page.locator(".answer")).to_have_text(["Old", "Half"])
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Old"])
    say(page, "Two")
    assert sent(server) == ["One", "Old", "Two"]

    sides = 1 + (control == "Compare")
    press(*[Reply("New")] * sides)
    expect(page.locator(".answer")).to_have_text(["Old", *["New"] * sides])


def test_the_model_is_sent_the_comparison_that_followed_a_stop(page, server):
    server.replies += [Reply("Half", ending="hang"), Reply("Whole"), Reply("Whole")]
    start(page, "One")
    expect(page.locator(".answer")).to_have_text("Half")
    page.click("#send")
    page.click("#compare")
    expect(page.locator(".answer")).to_have_text(["Whole", "Whole"])
    wait(page)
    say(page, "Two")
    assert sent(server) == ["One", "Whole", "Two"]


@pytest.mark.parametrize("status", [400, 413])
def test_a_refused_question_does_not_block_the_next(page, server, status):
    server.replies += [Reply("First"), Reply("too long", status=status)]
    for question in ("One", "Long", "Short"):
        say(page, question)
    assert (sent(server), questions(page)) == (["One", "First", "Short"], ["One", "Long", "Short"])


def test_new_chat_and_edit_can_be_undone(page, server):
    server.replies += [Reply("First"), Reply("Half", ending="hang")]
    say(page, "One")
    start(page, "Two")
    expect(page.locator(".answer").last).to_have_text("Half")
    page.dblclick("#clear")
    page.reload()
    assert questions(page) == []
    page.click("#undo")
    page.fill("#message", "Three")
    page.get_by_role("button", name="Edit").click()
    page.click("#clear")
    for _ in range(2):
        page.click("#undo")
    expect(page.locator("#undo")).to_be_hidden()
    page.press("#message", "Enter")
    wait(page)
    assert sent(server) == ["One", "First", "Two", "Half", "Three"]


def test_one_click_compares_drafts_off_and_on(page, server):
    text = "Same words. " * 8
    server.replies += [Reply("First"), Reply(text, speed=40), Reply(text, speed=400)]
    say(page, "One")
    page.fill("#temperature", "0.7")
    page.fill("#message", "Two")
    page.click("#compare")
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"identical.* off, .* on: \d"))
    expect(page.locator(".verdict")).to_be_in_viewport()
    off, on = server.requests[1:]
    assert off | {"draft": True} == on and off["draft"] is False and isinstance(on["seed"], int)
    assert sent(server) == ["One", "First", "Two"]

    server.replies += [Reply("a b c"), Reply("a b d")]
    page.click("#compare")
    expect(page.locator(".verdict")).to_contain_text("differ, from token 3")
    say(page, "Three")
    assert sent(server) == ["One", "First", "Two", "a b c", "Three"]


def test_a_reload_keeps_the_chat_even_in_the_middle_of_an_answer(page, server):
    server.replies += [Reply("First", reasoning="Hm."), Reply("Half", ending="hang")]
    page.fill("#limit", "77")
    say(page, "One")
    start(page, "Two")
    expect(page.locator(".answer").last).to_have_text("Half")
    page.fill("#message", "Three")
    page.reload()
    expect(page.locator(".note").last).to_have_text("Stopped.")
    expect(page.locator(".reasoning").first).to_contain_text("Hm.")
    page.press("#message", "Enter")
    wait(page)
    assert sent(server) == ["One", "First", "Two", "Half", "Three"]
    assert server.requests[-1]["max_tokens"] == 77
    page.click("#clear")
    page.reload()
    assert questions(page) == []


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (Reply("too long", status=400, code="context_length_exceeded"), "start a new chat"),
        (Reply("the queue is full", status=429), "Retry in a moment"),
        (Reply("Half", ending="break"), "server is running"),
        (Reply("Half", ending="error"), "server's log"),
    ],
)
def test_an_error_comes_into_view_and_a_retry_asks_once(page, server, failure, advice):
    server.replies += [Reply("Line\n\n" * 80), failure]
    say(page, "One")
    page.evaluate("document.querySelector('main').scrollTop = 0")
    say(page, "Two")
    expect(page.get_by_role("alert")).to_contain_text(advice)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.get_by_role("button", name="Retry").click()
    wait(page)
    assert sent(server)[::2] == questions(page) == ["One", "Two"] and len(sent(server)) == 3
    assert page.get_by_role("alert").count() == 0


def test_a_stopped_question_is_neither_lost_nor_doubled(page, server):
    def stop(text):
        server.replies.append(Reply("", ending="hang"))
        with page.expect_response("**/completions"):
            start(page, text)
        page.keyboard.press("Escape")
        wait(page)

    stop("One")
    say(page, "One")
    assert sent(server) == questions(page) == ["One"]
    stop("Two")
    say(page, "Three")
    assert sent(server) == ["One", "Hello there.", "Two", "Three"]
    stop("Four")
    page.get_by_role("button", name="Edit").click()
    assert (page.input_value("#message"), questions(page)) == ("Four", ["One", "Two", "Three"])
