"""How smoothly the page draws a long answer, and whether the speed that it shows is true.

A scripted server sends the answer to headless Chromium, so no model is needed.
"""

import argparse
import shutil
import statistics

from playwright.sync_api import sync_playwright
from scripted_server import Reply, scripted_server, tokens_of
from tables import header, row

SENTENCE = "A cheap pass **drafts** some tokens, and an accurate one `verifies` them all at once. "
CODE_LINE = "    total = sum(price * count for price, count in basket)\n"
# What each kind of answer starts with, and what it then repeats.
KINDS = {
    "Prose, lists and code": (
        "",
        f"## Part\n\n{SENTENCE * 3}\n\n- {SENTENCE}\n- {SENTENCE}\n\n```\n{CODE_LINE * 5}```\n\n",
    ),
    "One block of code": ("```python\n", CODE_LINE),
    "One line": ("", SENTENCE),
}
WATCH_FRAMES = """() => {
    window.frames_ = [];
    let before = performance.now();
    (function watch() {
        const now = performance.now();
        frames_.push(now - before);
        before = now;
        requestAnimationFrame(watch);
    })();
}"""


def answer(kind, tokens):
    start, part = KINDS[kind]
    repeats = tokens // len(tokens_of(part)) + 1
    return "".join(tokens_of(start + part * repeats)[:tokens])


def measure(browser, server, text, speed):
    """The 99th-percentile and longest frames in ms, and the shown and true speeds."""
    with browser.new_page(viewport={"width": 1000, "height": 700}) as page:
        page.goto(server.url)
        server.replies.append(Reply(text, speed))
        page.fill("#message", "Go on")
        page.evaluate(WATCH_FRAMES)
        page.press("#message", "Enter")
        # Asked only now and then, since a watch on the page would take time from it.
        done = "() => document.getElementById('send').textContent === 'Send'"
        page.wait_for_function(done, polling=500, timeout=0)
        frames, shown = page.evaluate("frames_"), float(page.text_content("#speed"))
    late = statistics.quantiles(frames, n=100, method="inclusive")[-1]
    return late, max(frames), shown, server.true_speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2000, 8000])
    parser.add_argument("--speed", type=float, default=600, help="tokens a second")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cases = [(kind, tokens) for kind in KINDS for tokens in options.tokens]
    results = {case: [] for case in cases}
    with sync_playwright() as playwright, scripted_server() as server:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        measure(browser, server, SENTENCE * 4, speed=50)  # Loads the fonts.
        for _ in range(options.repeats):
            for case in cases:
                results[case].append(measure(browser, server, answer(*case), options.speed))
    frames = "99th-percentile frame, ms", "Longest frame, ms"
    header("Answer", "Tokens", *frames, "Shown tokens/s", "True tokens/s")
    for (kind, tokens), runs in results.items():
        medians = map(statistics.median, zip(*runs, strict=True))
        row(kind, f"{tokens:,}", *(f"{value:.0f}" for value in medians))


if __name__ == "__main__":
    main()
