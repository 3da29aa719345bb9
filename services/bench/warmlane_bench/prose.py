"""Real English for prompts: the paragraphs of Python's language reference, which it ships."""

import itertools
import re
from pydoc_data.topics import topics


class Prose:
    """Returns consecutive passages, which are the same in every run."""

    def __init__(self) -> None:
        paragraphs = dict.fromkeys(
            " ".join(paragraph.split())
            for topic in topics.values()
            for paragraph in topic.split("\n\n")
        )
        plain = [
            text for text in paragraphs if re.fullmatch(r"[A-Z][\w ,.;:()'\"\u2019-]{120,}", text)
        ]
        self._words = itertools.cycle(" ".join(plain).replace('"', "").split())

    def take(self, words: int) -> str:
        return " ".join([next(self._words) for _ in range(words)])

    def question(self, words: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.take(words)}]

    def instructions(self, words: int) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.take(words)}]
