"""From tokens to text, a token at a time, and stop strings on that text."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

_CONTEXT = 6  # prompt tokens that can change how the first new one reads; more than any character takes
_LONGEST_WAIT = 16  # tokens; after that a broken character is not going to be completed

# Byte-level vocabularies spell a printable byte as itself, and number the others from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.size = len(tokenizer)
        added = (token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special)
        self.special = frozenset((*tokenizer.all_special_ids, *added))
        self.decode: Callable[[list[int]], str]
        if type(tokenizer)._decode.__qualname__ == "TokenizersBackend._decode":  # the same, without its Python
            self.decode = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        else:
            self.decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._spelling = tokenizer.convert_ids_to_tokens
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]

    def piece(self, token: int) -> str:
        """A token's text as it reads in mid-sentence, leading space included."""
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]

    def pieces(self, tokens: Sequence[int]) -> Iterator[str]:
        """What each token adds to their text."""
        text = Detokeniser(self, [], keep_special=True)
        for count, token in enumerate(tokens, 1):
            yield text.add(token) + (text.flush() if count == len(tokens) else "")

    def piece_bytes(self, token: int) -> bytes:
        """Like `piece`, but right for a token that is part of a character too."""
        if "\ufffd" not in (piece := self.piece(token)):
            return piece.encode()
        spelling = self._spelling(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return bytes(map(_BYTE_OF.__getitem__, spelling)) if set(spelling) <= _BYTE_OF.keys() else piece.encode()


class Detokeniser:
    """Decodes a short window and gives what it has grown by, so spaces and split characters come out right."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], *, keep_special: bool = False) -> None:
        self._decode = vocabulary.decode
        self._skipped = frozenset() if keep_special else vocabulary.special
        self._window: list[int] = []
        for token in prompt[-_CONTEXT:]:  # text starts afresh after a control token
            self._window = [] if token in vocabulary.special else [*self._window, token]
        while self._decode(self._window).startswith("\ufffd"):  # half a character would spoil the bytes after it
            del self._window[0]
        self._settled, self._settled_length = len(self._window), len(self._decode(self._window))

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        incomplete = text.endswith("\ufffd") and len(self._window) - self._settled < _LONGEST_WAIT
        return "" if incomplete or len(text) <= self._settled_length else self._settle(text)

    def flush(self) -> str:
        return self._settle(self._decode(self._window)) if len(self._window) > self._settled else ""

    def _settle(self, text: str) -> str:
        grown = text[self._settled_length :]
        self._window = self._window[self._settled :]
        self._settled, self._settled_length = len(self._window), len(self._decode(self._window))
        return grown


class StopScanner:
    """Withholds text that may be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep: bool) -> None:
        self._stops, self._keep = [stop for stop in stops if stop], keep
        self._tail = ""  # withheld, unless the stop is kept in the text anyway
        self.matched: str | None = None

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        given = len(self._tail) if self._keep else 0
        text = self._tail + text
        if found := [(at, len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, length, self.matched = min(found)
            self._tail = ""
            return text[given : at + length * self._keep]
        start = min(_possible_start(text, stop) for stop in self._stops)
        self._tail = text[start:]
        return text[given:] if self._keep else text[:start]

    def flush(self) -> str:
        return "" if self._keep else self._tail


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
