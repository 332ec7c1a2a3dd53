"""How the page draws an answer's Markdown, in headless Chromium."""

import random
import re

import pytest
from helpers.page import CODE, MARKDOWN, say
from helpers.page_server import Reply
from markdown_it import MarkdownIt
from playwright.sync_api import expect

pytestmark = pytest.mark.networked

AWKWARD = """\
- ```sh
  ls -l
  ```
- two

| a | b | c |
| :- | -: | - |
| 1 | | 3 |

    indented *code*

__bold__ and *across
lines*, &amp; [ahead][ref]\\
next

Title
=====
3. three

   loose
4. four

> - quoted
lazy

[ref]: https://example.com/ref
"""
MARKS = [
    *("\n", "\n", "\n\n", "\r\n", " ", "  ", "    ", "\t", "word", "é🙂", "- ", "1. ", "> ", "# "),
    *("```", "`", "*", "**", "_", "|", "| a | b |\n", "|-|-|\n", "---", "===", "\\", "&lt;", "<b>"),
    *("[r]", "[r]: https://example.com/\n\n", "[a](https://example.com/) "),
]
SHAPE = """root => [root, ...root.querySelectorAll('*')]
    .filter(e => e === root || !e.matches('span, div, button'))
    .map(e => {
        const copy = e.cloneNode(true);
        copy.querySelectorAll('.code > div').forEach(bar => bar.remove());
        const text = e.matches('pre') ? copy.textContent : copy.textContent.replace(/\\s+/g, '');
        const name = e === root ? '' : e.localName.replace(/^h\\d$/, 'h');
        return [name, text, e.href, e.start, e.getAttribute('style')?.replace(/[ ;]/g, '')];
    })"""
COMPARE = f"""(texts) => texts.map(([text, html]) => {{
    const [root, tinted] = [document.createElement('div'), newText()];
    const view = new MarkdownView(root, tinted);
    for (const character of text) {{
        extendText(tinted, character, /[a-m]/.test(character) ? 'draft' : 'verifier');
        view.draw();
    }}
    view.finish();
    const drafts = [...root.querySelectorAll('.draft')].map(span => span.textContent).join('');
    const expected = new DOMParser().parseFromString(html, 'text/html').body;
    return [...[root, expected].map({SHAPE}), drafts];
}})"""
REFERENCE = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


@pytest.mark.slow
def test_markdown_that_grows_by_characters_is_as_another_library_reads_it(page, server):
    rng = random.Random(0)
    texts = [MARKDOWN, AWKWARD, *("".join(rng.choices(MARKS, k=25)) + "\n" for _ in range(300))]
    page.evaluate("void parser.set({linkify: false})")  # Bare addresses are no part of CommonMark.
    drawn = page.evaluate(COMPARE, [(text, REFERENCE.render(text)) for text in texts])
    for text, (found, expected, _) in zip(texts, drawn, strict=True):
        assert found == expected, text
    for found, _, drafts in drawn[:2]:
        assert drafts == "".join(re.findall("[a-m]", found[0][1]))


def test_code_can_be_copied_and_a_reload_draws_the_same(page, server):
    server.replies += [Reply(MARKDOWN, speed=200)]
    say(page, "Plan")
    answer = page.locator(".answer")
    assert answer.locator("strong .draft, pre .lookup").count() > 2

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    drawn_in_deltas = answer.inner_html().replace("Copied", "Copy")
    page.reload()
    assert answer.inner_html() == drawn_in_deltas


def test_nothing_that_a_model_writes_runs_or_is_fetched(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    markup = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
    links = f"[a](javascript:alert(1)) [b](data:text/html,x) ![c]({server.url}image)"
    server.replies += [Reply(f"{markup}\n{links}\n```{markup}\n{markup}", reasoning=markup)]
    say(page, markup)
    assert (page.locator("main img, main script").count(), page.title()) == (0, "QSpec")
    assert [a.get_attribute("href") for a in page.locator("main a").all()] == [f"{server.url}image"]
    assert markup in page.text_content(".answer") and urls == [f"{server.url}v1/chat/completions"]


@pytest.mark.parametrize(
    "text", ["Some *words* here.\n" * 400, "word " * 3000, "```\n" + "a" * 9000]
)
def test_what_is_drawn_is_not_drawn_again(page, server, text):
    """The work is counted, not timed. The benchmark case `page` times it."""
    page.evaluate(
        """() => new MutationObserver(changes => {
            const gone = changes.flatMap(change => [...change.removedNodes]);
            const length = Math.max(0, ...gone.map(node => node.textContent.length));
            window.redrawn = Math.max(window.redrawn ?? 0, length);
        }).observe(document.getElementById('log'), {childList: true, subtree: true})"""
    )
    server.replies += [Reply(text, speed=5000)]
    say(page, "Go")
    assert page.evaluate("window.redrawn ?? 0") <= 200
    shown = page.text_content(".answer").removeprefix("Copy")
    assert shown.strip() == re.sub("\\*|```\n", "", text).strip()
    expect(page.get_by_role("button", name="Retry")).to_be_in_viewport()


def test_a_finished_block_is_not_parsed_again(page, server):
    longest = page.evaluate(
        """() => {
            const [tinted, parse] = [newText(), parser.parse.bind(parser)];
            let longest = 0;
            parser.parse = (text, found) => {
                longest = Math.max(longest, text.length);
                return parse(text, found);
            };
            const view = new MarkdownView(document.createElement('div'), tinted);
            for (let count = 0; count < 500; count++) {
                extendText(tinted, 'Some words.\\n\\n- One\\n- Two\\n\\n', 'draft');
                view.draw();
            }
            return longest;
        }"""
    )
    assert 0 < longest < 100
