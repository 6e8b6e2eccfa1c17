"""Guesses that the text goes on as it did the last time that it ended this way."""

from collections.abc import Sequence as Many
from weakref import WeakKeyDictionary

from engine.generation import Generation
from engine.sequence import Sequence, Work
from engine.speculation.drafter import Drafter, Guess

_LENGTHS = (1, 2, 3, 4, 6, 10, 16)  # of the matched ending, for each grade
_REMEMBERED = 1 << 14  # tokens of each owner's replies
_BETWEEN_REPLIES = chr(0x10FFFF)


class NgramDrafter(Drafter):
    """Tokens are held as the characters of a string, so that Python's string search does the work."""

    free = True

    def __init__(self) -> None:
        self.chances = [0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9]
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()
        self._replies: dict[str, str] = {}  # by owner, of which there is one for each API key

    def guess(self, asked: Many[tuple[Work, Generation]]) -> list[Guess | None]:
        return [self._guess(work, self._replies.get(generation.request.owner, "")) for work, generation in asked]

    def learn(self, generation: Generation) -> None:
        request = generation.request
        reply = "".join(map(chr, generation.sequences[0].tokens[len(request.prompt) :]))
        self._replies[request.owner] = (self._replies.get(request.owner, "") + reply + _BETWEEN_REPLIES)[-_REMEMBERED:]

    def _guess(self, work: Work, replies: str) -> Guess | None:
        text = self._texts.get(work.sequence, "")
        text += "".join(map(chr, work.sequence.tokens[len(text) :]))
        self._texts[work.sequence] = text[: len(text) - work.drafts]
        best = None
        for source in (text, replies):
            end = len(source) - 1
            # A longer match cannot end later than a shorter one, so each search resumes where the last one stopped.
            for grade in range(best.grade + 1 if best else 0, len(_LENGTHS)):
                length = _LENGTHS[grade]
                if length > len(text) or (start := source.rfind(text[-length:], 0, end)) < 0:
                    break
                end = start + length
                best = best if source[end] == _BETWEEN_REPLIES else Guess(ord(source[end]), grade)
        return best
