"""The page's key field, model picker and layout, in headless Chromium."""

import pytest
from helpers.page import MARKDOWN, say, sent
from helpers.page_server import Reply
from playwright.sync_api import expect

pytestmark = pytest.mark.networked


def test_a_wrong_key_is_told_beside_its_field_on_a_small_phone(page, server):
    server.key = "sesame"
    page.set_viewport_size({"width": 320, "height": 568})
    page.reload()
    expect(page.locator("#key")).to_be_focused()
    refusal = page.locator("#login").get_by_role("alert")
    expect(refusal).to_be_hidden()
    for key, words in (("sésame", "cannot be sent"), ("barley", "wrong")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(refusal).to_contain_text(words)
        expect(refusal).to_be_in_viewport(ratio=1)
    page.fill("#key", "sesame")
    page.press("#key", "Enter")
    expect(page.locator("#login")).to_be_hidden()


def test_it_fits_a_small_phone_and_needs_no_pointer(page, server):
    page.set_viewport_size({"width": 320, "height": 568})
    wide = f"{MARKDOWN}\n{'x' * 200}\n```\n{'y' * 200}\n```"
    server.replies += [Reply(wide), Reply(wide)]
    page.keyboard.type("z" * 90)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".verdict")).to_be_in_viewport()
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter", "Tab", "Space"):
        page.keyboard.press(key)
    expect(page.locator("#drafts")).not_to_be_checked()
    for control in page.locator("footer :is(button, input, textarea):visible").all():
        expect(control).to_be_in_viewport(ratio=1)
    for part in ("html", "main"):
        assert page.locator(part).evaluate("e => e.scrollWidth <= e.clientWidth")
    assert page.locator("main").bounding_box()["height"] > 200


def test_the_picker_names_the_model_and_follows_the_servers_list(page, server):
    picker = page.get_by_role("combobox", name="Model")
    say(page, "One")
    assert "model" not in server.requests[-1] and picker.count() == 0

    long = "org/" + "x" * 200
    server.models = [{"id": "a"}, {"id": "<b>b</b>"}, {"id": long}]
    server.models.append({"id": "e", "embedding_only": True})
    page.set_viewport_size({"width": 320, "height": 568})
    page.reload()
    expect(picker.locator("option")).to_have_text(["a", "<b>b</b>", long])
    expect(picker).to_be_in_viewport(ratio=1)
    picker.select_option("<b>b</b>")
    page.reload()
    expect(picker).to_have_value("<b>b</b>")

    del server.models[1]
    server.replies += [Reply("it is gone", status=404, param="model")]
    say(page, "Two")
    assert server.requests[-1]["model"] == "<b>b</b>"
    expect(page.get_by_role("alert")).to_contain_text("Choose a model")
    expect(picker).to_have_value("a")
    say(page, "Three")
    assert (server.requests[-1]["model"], sent(server)[2:]) == ("a", ["Two", "Three"])
