"""The official `openai` package against the HTTP API."""

import openai
import pytest
from chat_models import CLOCK, HERMES, WEATHER, user
from scripted import ScriptedCluster, http, write_text_model

from shardline.cluster.tokens import Fault, RequestError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the completions endpoint
CHAT = {"model": "chat", "messages": [user("Hi")]}


@pytest.fixture
def api(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_chat_reply_has_usage_logprobs_and_a_fingerprint(served, api):
    served.cluster.say("Hello there")
    served.cluster.cached_tokens = 5
    reply = api.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2, max_completion_tokens=2, n=2)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (index, "Hello there", "length") for index in range(2)
    ]
    entry = reply.choices[1].logprobs.content[1]
    assert (entry.token, bytes(entry.bytes), len(entry.top_logprobs)) == (" there", b" there", 2)
    prompt = len(served.sdk.tokenize(messages=CHAT["messages"]))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + 4)
    assert reply.usage.prompt_tokens_details.cached_tokens == 5
    assert reply.system_fingerprint == "revision-1-kv-exact"


def test_a_stream_opens_with_the_role_and_closes_with_usage(served, api):
    served.cluster.say("a\u2028b\n\ndata: c")
    *chunks, last = api.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a\u2028b\n\ndata: c"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], len(served.cluster.reply) + 1)


def test_streamed_tool_calls_join_up_to_the_unstreamed_ones(served, api):
    calls = ['{"name": "weather", "arguments": {"city": "São Paulo"}}', '{"name": "clock"}']
    served.cluster.say("\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls))
    whole = api.chat.completions.create(**CHAT, tools=[WEATHER, CLOCK]).choices[0]
    with api.chat.completions.stream(**CHAT, tools=[WEATHER, CLOCK]) as stream:
        joined = stream.get_final_completion().choices[0]
    for choice in (whole, joined):
        found = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert found == [("weather", '{"city": "São Paulo"}'), ("clock", "{}")]
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "-3"}
    api.chat.completions.create(model="chat", messages=[user("Hi"), whole.message, result])
    assert calls[0] in served.cluster.tokenizer.decode(served.cluster.streams[-1].request.prompt)


def test_a_batch_of_token_arrays_is_scored_as_lm_eval_asks(api):
    prompts = [[500, 600, 700], [800, 900]]
    reply = api.completions.create(model="chat", prompt=prompts, echo=True, max_tokens=0, logprobs=1, n=2)
    scores = [choice.logprobs.token_logprobs for choice in reply.choices]
    assert scores == [[None, -0.6, -0.7]] * 2 + [[None, -0.9]] * 2
    assert reply.choices[0].logprobs.top_logprobs[0] is None
    assert max(reply.choices[0].logprobs.top_logprobs[1].values()) == 0
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 0)


def test_echo_offsets_point_into_the_text(served, api):
    served.cluster.say(" and more")
    choice = api.completions.create(
        model="chat", prompt="Thé 😀 end", echo=True, logprobs=0, max_tokens=2
    ).choices[0]
    assert choice.text == "Thé 😀 end and more"
    assert [choice.text[offset:] for offset in choice.logprobs.text_offset[-3:]] == [
        " end and more",
        " and more",
        " more",
    ]


def test_equal_prompts_in_an_unseeded_batch_get_different_replies(api):
    reply = api.completions.create(model="chat", prompt=["Hi", "Hi"])
    assert reply.choices[0].text != reply.choices[1].text
    assert reply.usage.completion_tokens == 2 * 16


def test_response_format_constrains_the_reply(api):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1]}, "strict": True}}
    assert api.chat.completions.create(**CHAT, response_format=wanted).choices[0].message.content == "[1]"
    reply = api.chat.completions.create(**CHAT, response_format={"type": "json_object"}, max_tokens=3)
    assert reply.choices[0].message.content.startswith("{")
    wanted["json_schema"]["schema"] = {"type": "banana"}
    with pytest.raises(openai.BadRequestError, match=r"response_format: .*banana"):
        api.chat.completions.create(**CHAT, response_format=wanted)


def test_fields_that_change_nothing_are_accepted_and_others_refused(served, api):
    served.cluster.say("ok")
    harmless = {"user": "u", "store": False, "metadata": {}, "best_of": 1, "stop": None, "min_tokens": 0}
    assert api.chat.completions.create(**CHAT, extra_body=harmless).choices[0].message.content == "ok"
    for name, value in {"best_of": 3, "min_tokens": 5, "temprature": 0, "modalities": ["audio"]}.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            api.chat.completions.create(**CHAT, extra_body={name: value})
        assert refusal.value.param == name


def test_reasoning_effort_is_accepted_where_it_changes_nothing(serve, tmp_path):
    served = serve(ScriptedCluster(write_text_model(tmp_path, HERMES)))
    served.cluster.say("ok")

    def status(effort, thinking):
        body = {"reasoning_effort": effort, "chat_template_kwargs": {"enable_thinking": thinking}}
        return http(f"{served.url}/v1/chat/completions", CHAT | body)[0]

    assert [status("high", False), status("none", False), status("medium", True)] == [200] * 3
    assert [status("high", True), status("none", True), status(1, False)] == [400] * 3


def test_models_are_listed(api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("chat").id] == ["chat"]
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("org/other")


def test_overload_is_a_429_with_a_hint_even_for_a_stream(served, api):
    served.cluster.hold_at, served.cluster.error = 0, RequestError(Fault.RESOURCE_EXHAUSTED, "full", 1.5)
    with pytest.raises(openai.RateLimitError) as refusal:
        api.chat.completions.create(**CHAT, stream=True)
    assert refusal.value.response.headers["retry-after"] == "2"


def test_a_failure_in_mid_stream_is_an_error_and_not_a_short_reply(served, api):
    served.cluster.hold_at, served.cluster.error = 3, RequestError(Fault.UNAVAILABLE, "no capacity")
    with pytest.raises(openai.APIError, match="no capacity"):
        list(api.chat.completions.create(**CHAT, stream=True))
