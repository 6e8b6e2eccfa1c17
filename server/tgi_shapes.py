"""TGI's tokens, details and stream events, which the handler's route borrows too."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from engine.parameters import Body
from engine.request import Reply, Token
from handler import FINISH_REASONS
from server.formats import Format
from server.wire import finite

if TYPE_CHECKING:
    from engine.engine import Engine
    from engine.text import Vocabulary


class TgiFields(Body):
    """TGI's parameters that the handler's route takes too."""

    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Annotated[int, Field(ge=0, le=20)] = 0
    return_full_text: bool | None = None
    grammar: Format = Format()
    adapter_id: str | None = None
    watermark: Literal[False] = False

    def request_fields(self, engine: "Engine") -> dict[str, Any]:
        constraint = self.grammar.constraint("grammar")
        return {
            "grammar": constraint and engine.grammars.compile(constraint),
            "adapter": self.adapter_id,
            "top_logprobs": self.top_n_tokens,
            "score_prompt": self.decoder_input_details,
        }


def _token(vocabulary: "Vocabulary", token_id: int, logprob: float | None, text: str | None = None) -> dict[str, Any]:
    text = vocabulary.piece(token_id) if text is None else text
    return {"id": token_id, "text": text, "logprob": finite(logprob), "special": token_id in vocabulary.special}


def _top(vocabulary: "Vocabulary", token: Token) -> list[dict[str, Any]]:
    return [_token(vocabulary, *other) for other in token.top]


def _summary(reply: Reply) -> dict[str, Any]:
    assert reply.finish
    finish = reply.finish
    return {
        "finish_reason": FINISH_REASONS[finish.reason],
        "generated_tokens": finish.generated_tokens,
        "seed": finish.seed,
    }


def details(vocabulary: "Vocabulary", reply: Reply, fields: TgiFields) -> dict[str, Any]:
    """The "details" entry of a whole reply, if it was asked for."""
    if not (fields.details or fields.decoder_input_details):
        return {}
    body = _summary(reply) | {
        "prefill": [{"id": token.id, "text": token.text, "logprob": finite(token.logprob)} for token in reply.prompt],
        "tokens": [
            _token(vocabulary, t.id, t.logprob, None if t.id in vocabulary.special else t.text) for t in reply.tokens
        ],
    }
    top = {"top_tokens": [_top(vocabulary, token) for token in reply.tokens]} if fields.top_n_tokens else {}
    return {"details": body | top}


class TokenEvents:
    """An event for each token. Their texts join to exactly the generated text."""

    def __init__(self, vocabulary: "Vocabulary", fields: TgiFields, prefix: str) -> None:
        self._vocabulary, self._fields, self._texts = vocabulary, fields, [prefix]

    def __call__(self, _index: int, piece: Reply) -> Iterator[dict[str, Any]]:
        for token in piece.tokens:
            self._texts.append(token.text)
            finish = piece.finish if token is piece.tokens[-1] else None
            shown = _token(self._vocabulary, token.id, token.logprob, token.text)
            shown["special"] &= not token.text  # clients skip special tokens, and EOS may release withheld text
            yield {
                "index": len(self._texts) - 1,
                "token": shown,
                **({"top_tokens": _top(self._vocabulary, token)} if self._fields.top_n_tokens else {}),
                "generated_text": finish and "".join(self._texts),
                "details": _summary(piece) | {"input_length": finish.prompt_tokens}
                if finish and self._fields.details
                else None,
            }
