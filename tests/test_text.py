import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from engine.request import Request
from engine.text import StopScanner, Vocabulary
from engine.writer import ReplyWriter
from tests.servers import SMOL


def sentencepiece_style():
    """Marks spaces with ▁, drops the first one in decoding, and spells what it lacks in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz.:P"]
    return transformers.LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return transformers.AutoTokenizer.from_pretrained(SMOL) if request.param == "byte-level" else sentencepiece_style()


def stream(tokenizer, prompt, continuation, *, ends=False, **options):
    """The pieces that a model which wrote `continuation` would send, and how it finished."""
    prompt_tokens = tokenizer.encode(prompt, add_special_tokens=False)
    whole = tokenizer.encode(prompt + continuation, add_special_tokens=False)
    assert whole[: len(prompt_tokens)] == prompt_tokens
    tokens, pieces = whole[len(prompt_tokens) :] + [tokenizer.eos_token_id] * ends, []
    request = Request(prompt=prompt_tokens, max_tokens=len(tokens), stream=True, **options)
    writer = ReplyWriter(request, Vocabulary(tokenizer), frozenset([tokenizer.eos_token_id]), pieces.append)
    for token in tokens:
        if not writer.finished:
            writer.add(token, 0.0)
            writer.send()
    return [piece.text for piece in pieces], pieces[-1].finish


@pytest.mark.parametrize("continuation", ["    return x", " wait ... what ?", " a 🦜 b 日本語", " it 's . , !"])
def test_every_space_and_whole_characters_come_out(tokenizer, continuation):
    pieces, finish = stream(tokenizer, "def f:", continuation, ends=True)
    assert "".join(pieces) == continuation
    assert finish.reason == "eos"


def test_a_stop_cuts_inside_a_token(tokenizer):
    pieces, finish = stream(tokenizer, "it is", " Paris now", stop=("Pari",))
    assert ("".join(pieces), finish.reason, finish.stop) == (" ", "stop", "Pari")
    assert "".join(stream(tokenizer, "it is", " Paris now", stop=("Pari",), keep_stop=True)[0]) == " Pari"


@pytest.mark.parametrize("ends", [False, True])
def test_a_possible_stop_is_withheld_until_it_fails_or_the_reply_ends(tokenizer, ends):
    pieces, finish = stream(tokenizer, "say", " one two one three one", stop=("one two three",), ends=ends)
    assert "".join(pieces) == " one two one three one"
    assert next(piece for piece in pieces if piece.strip()).startswith("one two")
    assert finish.reason == ("eos" if ends else "length")


def test_the_prompt_is_never_matched(tokenizer):
    assert "".join(stream(tokenizer, "stop here", " and go", stop=("here and", "stop"))[0]) == " and go"


def test_parts_of_a_character_have_their_bytes(tokenizer):
    tokens, vocabulary = tokenizer.encode("a🦜", add_special_tokens=False), Vocabulary(tokenizer)
    assert b"".join(map(vocabulary.piece_bytes, tokens)).lstrip() == "a🦜".encode()


def test_the_earliest_stop_wins():
    assert StopScanner(["cd", "bcde"], keep=False).add("abcdef") == "a"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", max_size=4), max_size=3), st.booleans())
def test_scanning_in_pieces_equals_searching_the_text_so_far(pieces, stops, keep):
    scanner, given_out, text = StopScanner(stops, keep=keep), "", ""
    for piece in pieces:
        given_out, text = given_out + scanner.add(piece), text + piece
        if found := [(text.find(stop), len(stop)) for stop in stops if stop and stop in text]:
            at, length = min(found)
            assert given_out == text[: at + length * keep]
            return
    assert given_out + scanner.flush() == text


def test_a_prompt_that_ends_in_many_byte_tokens_spoils_nothing(tokenizer):
    assert "".join(stream(tokenizer, "great 🦜🦜", "\n🦜")[0]) == "\n🦜"
