"""Lets a parser of text that comes in deltas be written as if the text were all there.

Such a parser is a generator, and yields when it has to wait for more. No step here decides
before the text does, so the result is the same wherever the text is cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Write = Callable[[str], object]

SPACES = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what was expected, or ends too soon."""


class Cursor:
    """A cursor never goes back, so each character is read once."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._passed: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def passed(self) -> str:
        """Returns the text that was read since the last call."""
        passed, self._passed = self._passed, []
        return "".join(passed)

    def peek(self) -> Waiting[str]:
        """Returns the next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Waiting[str]:
        if not (yield from self.peek()):
            raise Malformed
        return self._advance(self._at + 1)

    def sees(self, *texts: str) -> Waiting[str]:
        """Returns the first of these texts that comes next, or ""."""
        for text in texts:
            while (ahead := self._text[self._at : self._at + len(text)]) != text:
                if self._ended or not text.startswith(ahead):
                    break
                yield
            else:
                return text
        return ""

    def foresees(self, pattern: re.Pattern[str], undecided: re.Pattern[str]) -> Waiting[bool]:
        """Says whether the pattern comes next. It waits for as long as `undecided` matches."""
        while not self._ended and undecided.match(self._text, self._at):
            yield
        return pattern.match(self._text, self._at) is not None

    def take(self, *texts: str) -> Waiting[str]:
        text = yield from self.sees(*texts)
        return self._advance(self._at + len(text))

    def expect(self, *texts: str) -> Waiting[None]:
        """Reads each of these in turn, and any whitespace before it."""
        for text in texts:
            yield from self.run(SPACES)
            if not (yield from self.take(text)):
                raise Malformed

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Reads as far as a pattern of the form [...]* goes."""
        parts: list[str] = []
        yield from self.copy(characters, parts.append)
        return "".join(parts)

    def copy(self, characters: re.Pattern[str], write: Write) -> Waiting[None]:
        """Reads as `run` does, but hands the text on as it comes."""
        while True:
            if (found := characters.match(self._text, self._at)) and found[0]:
                write(self._advance(found.end()))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def copy_until(self, tags: Sequence[str], write: Write) -> Waiting[str]:
        """Hands on the text before the first tag. Reads that tag and returns it, if one comes."""
        tag = yield from self.copy_before(tags, write)
        return self._advance(self._at + len(tag))

    def copy_before(self, tags: Sequence[str], write: Write) -> Waiting[str]:
        """Does as `copy_until` does, but leaves the tag unread."""
        pattern = re.compile("|".join(map(re.escape, tags)))
        while True:
            found = pattern.search(self._text, self._at)
            end = found.start() if found else len(self._text) - self._begun(tags)
            if end > self._at:
                write(self._advance(end))
            if found:
                return found[0]
            if self._ended:
                return ""
            yield

    def _begun(self, tags: Sequence[str]) -> int:
        """Counts the last characters that may yet become a tag."""
        longest = 0 if self._ended else min(max(map(len, tags)), len(self._text) - self._at)
        for count in range(longest, 0, -1):
            if any(tag.startswith(self._text[-count:]) for tag in tags):
                return count
        return 0

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._passed.append(text)
        return text
