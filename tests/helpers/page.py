"""Uses the chat page as a person does."""

CODE = 'def f(a_b):\n\n    return "<b>**x**</b>"\n'
MARKDOWN = f"""\
### A *plan*

Some **bold and *slanted* words**, `a < b`, ~~gone~~, \\*stars\\* and a_b_c.
See [the site](https://example.com/a_(b)).

1. One
   - inner
   - second
2. Two

> Quoted

```python
{CODE}```

| Name | Size |
| --- | --- |
| a \\| b | **2** |

---

The end."""


def sent(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def questions(page):
    return page.locator(".user").all_text_contents()


def start(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")


def wait(page):
    page.wait_for_selector("#send:text('Send')")


def say(page, text):
    start(page, text)
    wait(page)
