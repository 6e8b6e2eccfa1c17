"""What a step costs and what a token is worth, in seconds, from the steps so far."""

_LARGE_STEP = 16  # tokens, from which arithmetic outweighs reading the weights


def toward(old: float | None, new: float, weight: float) -> float:
    return new if old is None else old + weight * (new - old)


class Costs:
    def __init__(self) -> None:
        self.check: float | None = None  # what one more guess adds to a step
        self._arithmetic: float | None = None  # for each token of a large step
        self._plain: dict[int, float] = {}  # a step without guesses, by the number of sequences
        self._recent: dict[int, tuple[float, float]] = {}  # mean seconds and tokens of a step, by the same

    def token_worth(self, sequences: int) -> float | None:
        """The time that a token now takes, or None until a plain step of this size has been timed."""
        if sequences not in self._plain:
            return None
        seconds, tokens = self._recent[sequences]
        return min(seconds / tokens, self._plain[sequences] / sequences)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _LARGE_STEP:
            self._arithmetic = toward(self._arithmetic, seconds / tokens, 0.3)

    def note_decode(self, sequences: int, guesses: int, tokens: int, run_seconds: float, all_seconds: float) -> None:
        if guesses:
            added = max(run_seconds - self._plain[sequences], 0) / guesses
            self.check = toward(self.check, added, 0.15)
        else:
            self._plain[sequences] = toward(self._plain.get(sequences), run_seconds, 0.3)
            # Drifting back to this estimate means that one slow step cannot end speculation for good.
            self.check = toward(self.check, min(self._arithmetic or run_seconds / 8, run_seconds / sequences), 0.02)
        before = self._recent.get(sequences, (all_seconds, tokens))
        self._recent[sequences] = toward(before[0], all_seconds, 0.1), toward(before[1], tokens, 0.1)
