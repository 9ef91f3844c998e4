"""Schemas and tool calls. The scripted cluster draws at random from whatever a mask allows."""

import json
import threading

import jsonschema
import pytest
from chat_models import CLOCK, HERMES, LLAMA, WEATHER, user
from scripted import ScriptedCluster, Served, write_text_model

from shardline.client import InvalidArgumentError
from shardline.cluster.gateway import grammar
from shardline.cluster.gateway.markup import TAGS

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"anyOf": [{"enum": ["é", 1]}, {"type": "null"}]}, "maxItems": 2},
        "code": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    },
    "required": ["name", "age", "code"],
    "additionalProperties": False,
}
ASK = {"messages": [user("Hi")], "tools": [WEATHER, CLOCK]}
MODELS = {
    "plain tags": {"template": HERMES, "plain": TAGS},
    "special tags": {"template": HERMES, "special": TAGS},
    "llama": {"template": LLAMA, "special": ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]},
}


@pytest.fixture(scope="module", params=MODELS)
def gateway(request, tmp_path_factory):
    folder = write_text_model(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    with Served(ScriptedCluster(folder), http_port=None) as served:
        served.sdk, served.llama = served.client(), request.param == "llama"
        yield served


def written_call(gateway, arguments):
    if gateway.llama:
        return f'{{"name": "weather", "parameters": {arguments}}}'
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def check_calls(choice):
    assert choice.finish_reason == "tool_calls"
    for call in choice.tool_calls:
        schema = WEATHER["function"]["parameters"] if call.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)
    return [call.name for call in choice.tool_calls]


def test_a_hundred_random_replies_all_match_their_schema(served):
    reply = served.sdk.generate("Go", json_schema=SCHEMA, n=100, seed=1, ignore_eos=True)
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), SCHEMA)
    assert len({choice.text for choice in reply.choices}) == 100


def test_forced_text_survives_a_tokenizer_that_would_normalize_it(serve, tmp_path):
    file = write_text_model(tmp_path) / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "NFC"}}))
    client = serve(ScriptedCluster(tmp_path), http_port=None).client()
    assert json.loads(client.generate("Go", json_schema={"const": "e\u0301"}).text) == "e\u0301"


def test_a_schema_cannot_loosen_its_own_enforcement(served):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(InvalidArgumentError, match=r"json_schema: .*uniqueItems"):
        served.sdk.generate("Go", json_schema=schema)


def test_a_schema_that_nothing_matches_is_refused_in_words(served):
    with pytest.raises(InvalidArgumentError, match=r"json_schema: .*no way to go on"):
        served.sdk.generate("Go", json_schema={"$ref": "#"})


def test_a_slow_grammar_moves_off_the_event_loop(served, monkeypatch):
    threads, mask_after = set(), grammar.Guide.mask_after

    def noted(guide, tokens):
        threads.add(threading.current_thread().name.partition("_")[0])
        return mask_after(guide, tokens)

    monkeypatch.setattr(grammar, "_CHEAP_SECONDS", -1)
    monkeypatch.setattr(grammar.Guide, "mask_after", noted)
    jsonschema.validate(json.loads(served.sdk.generate("Go", json_schema=SCHEMA).text), SCHEMA)
    assert threads == {"shardline-prepare", "shardline-mask"}


def test_tool_choice_forces_valid_calls(gateway):
    gateway.cluster.reply = None
    ask = {**ASK, "n": 12, "seed": 3, "chat_template_kwargs": {"enable_thinking": False}}
    required = [check_calls(choice) for choice in gateway.sdk.generate(**ask, tool_choice="required").choices]
    assert {name for names in required for name in names} == {"weather", "clock"}
    assert (max(map(len, required)) == 1) == gateway.llama
    one = gateway.sdk.generate(**ask, tool_choice="required", parallel_tool_calls=False)
    assert {len(check_calls(choice)) for choice in one.choices} == {1}
    named = gateway.sdk.generate(**ask, tool_choice={"type": "function", "function": {"name": "clock"}})
    assert [check_calls(choice) for choice in named.choices] == [["clock"]] * 12
    assert len({choice.tool_calls[0].id for choice in named.choices}) == 12


def test_the_only_call_allowed_joins_a_session_whole(gateway):
    call = written_call(gateway, '{"city": "Oslo"}')
    gateway.cluster.say(f"{call}\n{call}")
    session = gateway.sdk.session("one call")
    assert check_calls(reply := session.generate(**ASK, parallel_tool_calls=False)) == ["weather"]
    assert reply.token_ids == gateway.cluster.tokenizer.encode(call, continues=True)
    assert session.token_ids == reply.prompt_token_ids + reply.token_ids


def test_an_optional_call_is_parsed_and_text_is_left_alone(gateway):
    call = written_call(gateway, '{"city": "Oslo"}')
    gateway.cluster.say(f"<|python_tag|>{call}; {call}" if gateway.llama else f"{call}\n{call}")
    reply = gateway.sdk.generate(**ASK)
    assert (reply.text, check_calls(reply)) == ("", ["weather"] * 2)
    assert check_calls(gateway.sdk.generate(**ASK, parallel_tool_calls=False)) == ["weather"]
    declined = gateway.sdk.generate(**ASK, tool_choice="none")
    assert (declined.tool_calls, declined.finish_reason) == ([], "stop")
    assert call in declined.text


def test_a_strict_tool_holds_an_optional_call_to_its_schema(gateway):
    ask = {"messages": [user("Hi")], "tools": [{"function": {**WEATHER["function"], "strict": True}}]}
    gateway.cluster.say("No need.")
    assert gateway.sdk.generate(**ask).text == "No need."
    gateway.cluster.say(written_call(gateway, '{"city": "Rome"}'))
    assert check_calls(gateway.sdk.generate(**ask, parallel_tool_calls=False, seed=1)) == ["weather"]


@pytest.mark.parametrize("gateway", ["llama"], indirect=True)
def test_llama_may_open_an_enforced_call_with_its_python_tag(gateway):
    call = "<|python_tag|>" + written_call(gateway, '{"city": "Oslo"}')
    gateway.cluster.say(call)
    reply = gateway.sdk.generate(messages=[user("Hi")], tools=[WEATHER], json_schema={"type": "boolean"})
    assert reply.token_ids[0] == gateway.cluster.tokenizer.control_tokens["<|python_tag|>"]
    assert check_calls(reply) == ["weather"]


@pytest.mark.parametrize("gateway", ["plain tags", "special tags"], indirect=True)
@pytest.mark.parametrize(("keywords", "opening"), [({}, "<think>\n"), ({"enable_thinking": True}, "")])
@pytest.mark.parametrize("schema", [None, {"type": "boolean"}])
def test_reasoning_comes_apart_and_is_free_of_the_schema(gateway, keywords, opening, schema):
    gateway.cluster.say(f"{opening}Let me see.\n</think>\n\ntrue")
    reply = gateway.sdk.generate(messages=[user("Hi")], chat_template_kwargs=keywords, json_schema=schema)
    assert (reply.reasoning_content, reply.text) == ("Let me see.", "true")
