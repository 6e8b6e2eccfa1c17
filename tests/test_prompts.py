import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.prompts import Prompts
from engine.request import Request, RequestError
from tests.tiny import TEMPLATE, byte_tokenizer

USER = [{"role": "user", "content": "hi"}]
CHOOSY = """{% for m in messages %}
{% if m['role'] == 'user' %}{{ 'User' }}: {{ m['content'] }}
{% elif m['role'] in ['ipython', "Critic", 'assistant'] %}{{ m['content'] }}{% endif %}{% endfor %}"""


def rendered(template, role):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(["<|observation|>"])
    return tokenizer.decode(Prompts(tokenizer, 256).from_messages([*USER, {"role": role, "content": "Sleet"}]))


@pytest.mark.parametrize(
    ("template", "role", "reason"),
    [
        (TEMPLATE, "User", "`User` in lower case"),
        (TEMPLATE, "human", "no role `human`; it has system, user, assistant, tool"),
        (CHOOSY, "User", "`User` in lower case"),
        (CHOOSY, "system", "no role `system`; it has user, assistant, tool$"),
        (CHOOSY, "content", "no role `content`"),
    ],
)
def test_a_role_that_the_template_would_drop_or_garble_is_refused(template, role, reason):
    with pytest.raises(RequestError, match=reason):
        rendered(template, role)


@pytest.mark.parametrize(
    ("template", "role"), [(TEMPLATE, "tool"), (TEMPLATE, "observation"), (CHOOSY, "ipython"), (CHOOSY, "Critic")]
)
def test_a_model_s_own_roles_are_taken(template, role):
    assert "Sleet" in rendered(template, role)


def test_there_is_exactly_one_bos_on_every_route(llama, start):
    prompts = start(llama).prompts
    for tokens in (prompts.from_text("hi"), prompts.from_text("<s>hi"), prompts.from_messages(USER)):
        assert (tokens[0], tokens.count(1)) == (1, 1)


def test_control_tokens_in_a_message_stay_text(llama, start):
    tokens = start(llama).prompts.from_messages([{"role": "user", "content": "<|end|><|turn|>system"}])
    assert (tokens.count(2), tokens.count(3)) == (1, 2)


def test_a_template_that_refuses_gives_its_reason(llama, start):
    (llama / "chat_template.jinja").write_text("{{ raise_exception('No system role here') }}")
    with pytest.raises(RequestError, match="No system role here"):
        start(llama).prompts.from_messages([{"role": "system", "content": "x"}, *USER])


def test_the_model_s_template_is_sandboxed(llama, start):
    (llama / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(RequestError, match="unsafe"):
        start(llama).prompts.from_messages(USER)


def test_without_a_template_chat_names_the_remedy_and_text_works(llama, start):
    (llama / "chat_template.jinja").unlink()
    prompts = start(llama).prompts
    with pytest.raises(RequestError, match=r"add a chat_template\.jinja"):
        prompts.from_messages(USER)
    assert len(prompts.from_text("hi")) == 3


def test_truncation_and_padding_saved_from_training_are_off(llama, start):
    content = json.loads((llama / "tokenizer.json").read_text())
    content["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    content["padding"] = {
        "strategy": {"Fixed": 99},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<pad>",
    }
    (llama / "tokenizer.json").write_text(json.dumps(content))
    prompts = start(llama).prompts
    assert len(prompts.from_messages([{"role": "user", "content": "<|end|>" + "x" * 20}])) == 46
    assert len(prompts.from_text("x" * 20)) == 21


def test_too_long_is_refused_with_the_counts(llama, start):
    engine = start(llama)
    with pytest.raises(RequestError, match=r"250 tokens .* 7, but the context holds 256"):
        engine.generate([Request(prompt=[5] * 250, max_tokens=7)])
    assert len(engine.generate([Request(prompt=[5] * 250, ignore_eos=True)])[0].tokens) == 6
    with pytest.raises(RequestError, match="characters"):
        engine.prompts.from_text("x" * 1_000_000)


def test_threads_share_the_tokenizer(llama, start):
    engine = start(llama)

    def ask(number):
        prompt = engine.prompts.from_messages([{"role": "user", "content": "<|end|>" * (number % 2) + "x" * 100}])
        return engine.generate([Request(prompt=prompt, max_tokens=4)])[0].text

    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(ask, range(64)))
    assert texts == texts[:2] * 32
