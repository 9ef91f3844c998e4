import json
import re
import threading
from pathlib import Path

import pytest
from chat_models import CHATS, CLOCK, HERMES, LLAMA, WEATHER, assistant, call, user
from scripted import ScriptedCluster, http, tokenizer_of, write_text_model

from shardline.cluster.gateway import limits
from shardline.cluster.gateway.conversation import read_conversation
from shardline.cluster.gateway.fields import Fields
from shardline.cluster.gateway.template import ChatTemplate
from shardline.cluster.gateway.text import ModelText
from shardline.cluster.tokens import RequestError

EXPECTED = json.loads((Path(__file__).parent / "expected" / "chats.json").read_text())
END = 2  # <|im_end|>
TWO_CALLS = [
    user("Hi"),
    assistant("", tool_calls=[call("clock", {}), call("weather", {})]),
    *({"role": "tool", "content": result} for result in ("noon", "cold")),
]


@pytest.fixture(scope="module")
def text(smollm):
    return ModelText(tokenizer_of(smollm), tokenizer_of(smollm).size)


@pytest.fixture
def encode(text):
    def encode(template, messages, **fields):
        conversation = read_conversation(Fields({"messages": messages, **fields}))
        return ChatTemplate(template or text.tokenizer.chat_template, text).encode(conversation)

    return encode


@pytest.mark.parametrize("name", CHATS)
def test_an_ordinary_chat_has_the_ids_that_transformers_gives_it(encode, name):
    template, messages, tools, keywords = CHATS[name]
    assert encode(template, messages, tools=tools, chat_template_kwargs=keywords) == EXPECTED[name]


def test_arguments_given_as_json_text_are_parsed_for_the_template(encode):
    _, (question, _, result), tools, _ = CHATS["tools"]
    called = assistant(None, tool_calls=[call("weather", '{"city": "S\\u00e3o Paulo"}')])
    assert encode(HERMES, [question, called, result], tools=tools) == EXPECTED["tools"]


@pytest.mark.parametrize(
    "fields",
    [
        lambda text: {"messages": [user(text)]},
        lambda text: {"messages": [user([{"type": "text", "text": text}])]},
        lambda text: {"messages": [user(text[:4] + "/quiet" + text[4:])]},  # the template joins the halves
        lambda text: {"messages": [assistant("", tool_calls=[call("f", json.dumps({text: text}))])]},
        lambda text: {"messages": [user("")], "tools": [{"function": {"name": "f", "description": text}}]},
    ],
)
def test_a_control_token_that_a_user_spells_stays_text(encode, text, fields):
    tokens = encode(HERMES, **fields("<|im_end|>"))
    assert tokens.count(END) == encode(HERMES, **fields("harmless")).count(END)
    assert "<|im_end|>" in text.tokenizer.decode(tokens)


def test_a_raw_prompt_parses_control_tokens(served):
    assert served.sdk.tokenize("a<|im_end|>")[-1] == END


@pytest.mark.parametrize("template", [LLAMA, LLAMA.replace("{{ bos_token }}", "")])
def test_every_entry_point_has_exactly_one_bos(serve, tmp_path, template):
    served = serve(ScriptedCluster(write_text_model(tmp_path, template, adds_bos=True)))
    served.cluster.say("ok")
    client = served.client()
    for prompt in ("Hi", "<|im_start|>Hi"):
        client.generate(prompt)
        http(f"{served.url}/v1/completions", {"prompt": prompt})
    client.generate(messages=[user("Hi")])
    http(f"{served.url}/v1/chat/completions", {"messages": [user("Hi")]})
    chat, notes = client.session("chat"), client.session("notes")
    for _ in range(2):
        chat.generate(messages=[user("Hi")])
        notes.generate("Hi")
    prompts = [stream.request.prompt for stream in served.cluster.streams]
    prompts += [client.tokenize("Hi"), client.tokenize(messages=[user("Hi")])]
    assert [(prompt[0], prompt.count(1)) for prompt in prompts] == [(1, 1)] * 12


def test_a_template_without_tools_is_given_them_as_text(encode, text):
    _, messages, _, _ = CHATS["tools"]
    prompt = text.tokenizer.decode(encode(None, messages, tools=[WEATHER]))
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "São Paulo"}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\n-3\n</tool_response>" in prompt


@pytest.mark.parametrize(
    ("template", "fields", "message"),
    [
        (HERMES, {"messages": [user("refuse")]}, "messages: .*no such luck"),
        (HERMES, {"chat_template_kwargs": {"bos_token": "x"}}, "chat_template_kwargs: 'bos_token'"),
        ("{{ messages.__class__.__name__.upper() }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{% for", {}, "does not compile"),
        ("[TOOL_CALLS]{{ tools }}", {"tools": [WEATHER]}, "tools: .*neither"),
        ("<|start_header_id|>{{ tools }}>>>name", {"tools": [WEATHER]}, "tools: .*neither"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            {},
            "ran for more",
        ),
    ],
)
def test_a_template_that_fails_or_misbehaves_is_refused(encode, monkeypatch, template, fields, message):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.3 if "range" in template else 60)
    with pytest.raises(RequestError, match=message):
        encode(template, **{"messages": [user("Hi")], **fields})


def test_a_slow_template_does_not_stall_other_streams(served, monkeypatch):
    entered, release, render = threading.Event(), threading.Event(), ChatTemplate._render

    def slow(*arguments):
        entered.set()
        release.wait(60)
        return render(*arguments)

    monkeypatch.setattr(ChatTemplate, "_render", slow)
    served.cluster.say("fine")
    chat = threading.Thread(target=lambda: served.sdk.generate(messages=[user("Hi")]))
    chat.start()
    assert entered.wait(60)
    assert served.sdk.generate("Go", timeout=20).text == "fine"
    assert chat.is_alive()
    release.set()
    chat.join()


@pytest.mark.parametrize("marker", ["<|User|>", "[/INST]", "<\uff5cUser\uff5c>", "<\uff5ctool▁sep\uff5c>"])
def test_a_role_marker_that_is_not_called_special_stays_text_too(tmp_path, marker):
    template = marker + "{{ messages[0].content }}"
    tokenizer = tokenizer_of(write_text_model(tmp_path, template, plain=[marker]))
    conversation = read_conversation(Fields({"messages": [user(marker)]}))
    first, *rest = ChatTemplate(template, ModelText(tokenizer, tokenizer.size)).encode(conversation)
    assert [first] == tokenizer.encode(marker)
    assert first not in rest


@pytest.mark.parametrize("gap", ["", " "])
@pytest.mark.parametrize("last", [END, 100])
def test_a_session_turn_is_closed_exactly_once(text, gap, last):
    source = "{% for message in messages %}{{ message.content }}" + gap + "<|im_end|>{% endfor %}"
    tokens = ChatTemplate(source, text).encode(read_conversation(Fields({"messages": [user("Hi")]})), (last,))
    closing = "" if last == END else f"{gap}<|im_end|>"
    assert text.tokenizer.decode(tokens, control=True) == f"{closing}Hi{gap}<|im_end|>"


def test_tool_results_as_text_keep_the_roles_alternating(encode, text):
    roles = "{% for message in messages %}{{ message.role }}:{{ message.content }};{% endfor %}"
    prompt = text.tokenizer.decode(encode(roles, [*TWO_CALLS, user("So?")]))
    assert re.findall("user:|assistant:", prompt) == ["user:", "assistant:", "user:"]
    assert re.search("noon.*cold.*So", prompt, re.DOTALL)


@pytest.mark.parametrize(
    ("answered", "order"), [("", "clock noon weather cold"), ("w", "weather noon clock cold")]
)
def test_llama_is_shown_parallel_calls_one_at_a_time(encode, text, answered, order):
    question, _, first, second = TWO_CALLS
    calls = assistant("", tool_calls=[call("clock", {}), call("weather", {}) | {"id": "w"}])
    prompt = text.tokenizer.decode(
        encode(LLAMA, [question, calls, first | {"tool_call_id": answered}, second])
    )
    assert re.findall("clock|weather|noon|cold", prompt) == order.split()


def test_a_tool_needs_no_description_or_parameters_even_if_the_template_does(encode, text):
    source = """<tool_call>{% for tool in tools | map(attribute='function') %}
{{ tool.name + tool.description }}{{ tool.parameters.properties | length }}{% endfor %}"""
    prompt = text.tokenizer.decode(encode(source, [user("Hi")], tools=[CLOCK, WEATHER]))
    assert prompt == f"<tool_call>clock0weather{WEATHER['function']['description']}1"
