"""Routes that only tokenise: TGI's, and those that lm-evaluation-harness uses."""

from typing import Any

from starlette.requests import Request as HttpRequest

from engine.parameters import Body
from engine.request import RequestError
from server.openai_chat import ChatBody
from server.openai_common import TokenIds
from server.service import engine_of
from server.wire import new_router

router = new_router("Tokens")


class TokenizeBody(Body):
    inputs: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: TokenIds


def _spans(text: str, offsets: list[tuple[int, int, int]]) -> list[dict[str, Any]]:
    return [{"id": token, "text": text[start:stop], "start": start, "stop": stop} for token, start, stop in offsets]


@router.post("/tokenize")
def tokenize(http: HttpRequest, body: TokenizeBody) -> Any:
    """`inputs` gets TGI's list, and `prompt` gets the ids alone."""
    prompts = engine_of(http).prompts
    if body.inputs is not None:
        return _spans(body.inputs, prompts.offsets(body.inputs, add_special_tokens=body.add_special_tokens))
    if body.prompt is None:
        raise RequestError("Give `inputs` or `prompt`", "prompt")
    return {"tokens": prompts.from_text(body.prompt, add_special_tokens=body.add_special_tokens)}


@router.post("/chat_tokenize")
def chat_tokenize(http: HttpRequest, body: ChatBody) -> dict[str, Any]:
    engine = engine_of(http)
    tokens = engine.chat.prompt(body.conversation())
    text, offsets = "", []
    for token, piece in zip(tokens, engine.vocabulary.pieces(tokens), strict=True):
        offsets.append((token, len(text), len(text := text + piece)))
    return {"tokenize_response": _spans(text, offsets), "templated_text": text}


@router.post("/detokenize")
def detokenize(http: HttpRequest, body: DetokenizeBody) -> dict[str, str]:
    engine = engine_of(http)
    engine.check_token_ids(body.tokens, "tokens")
    return {"prompt": engine.vocabulary.decode(body.tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(http: HttpRequest) -> dict[str, Any]:
    tokenizer = engine_of(http).parts.model.tokenizer
    return {name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token", "chat_template")}
