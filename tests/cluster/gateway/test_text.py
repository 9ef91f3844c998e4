"""Tokens to text: stop strings, split characters and end tokens."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import ScriptedCluster, http, write_text_model

from shardline.cluster.gateway.detokenize import Detokenizer

TEXT = st.text("ab é😀", max_size=24)
STOPS = st.lists(st.text("ab é😀", min_size=1, max_size=4), max_size=3)


def cut_at_first_stop(text, stops):
    """The plain reading: the text as it stands when a stop first completes, without that stop."""
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], True
    return text, False


def spell(served, *pieces):
    served.cluster.reply = [served.cluster.tokenizer.token_bytes.index(piece) for piece in pieces]


@settings(max_examples=400)
@given(TEXT, STOPS, st.sets(st.integers(0, 96)))
def test_text_is_the_same_however_its_bytes_are_split(text, stops, cuts):
    data, detokenizer, sent = text.encode(), Detokenizer(stops), ""
    for start, end in pairwise([0, *sorted(cuts), 96]):
        if not detokenizer.stopped:
            sent += detokenizer.add(data[start:end])
    assert (sent + detokenizer.flush(), detokenizer.stopped) == cut_at_first_stop(text, stops)


def test_streamed_text_equals_unstreamed_text_on_both_apis(served):
    tokenizer = served.cluster.tokenizer

    @settings(max_examples=40)
    @given(st.lists(st.text("ab é😀", min_size=1, max_size=5), max_size=6), STOPS, st.integers(1, 4))
    def check(parts, stops, batch):
        served.cluster.reply = [token for part in parts for token in tokenizer.encode(part)]
        served.cluster.batch = batch
        body = {"prompt": "Go", "stop": stops, "max_tokens": 200}
        events = http(f"{served.url}/v1/completions", body | {"stream": True})[2].split("\n\n")
        assert events[-2:] == ["data: [DONE]", ""]
        texts = {
            "".join(chunk.text for chunk in served.sdk.stream("Go", stop=stops)),
            "".join(json.loads(event[6:])["choices"][0]["text"] for event in events[:-2]),
            json.loads(http(f"{served.url}/v1/completions", body)[2])["choices"][0]["text"],
        }
        assert texts == {cut_at_first_stop("".join(parts), stops)[0]}

    check()


def test_nothing_of_a_stop_that_spans_tokens_is_sent(served):
    spell(served, b"go", b"AB", b"C", b"DE", b"more")
    chunks = list(served.sdk.stream("Go", stop="ABCDE"))
    assert [chunk.text for chunk in chunks] == ["go", "", "", ""]
    assert chunks[-1].finish_reason == "stop"


def test_a_stop_matches_inside_a_token_and_drops_the_tokens_after_it(served):
    spell(served, b"go", b"xyz", b"more")
    served.cluster.batch = 3
    reply = served.sdk.generate("Go", stop="xy", logprobs=0)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("go", "stop", 2)
    assert [entry.token for entry in reply.logprobs] == ["go", "xyz"]


def test_the_start_of_a_stop_is_flushed_at_the_token_limit(served):
    spell(served, b"go", b"E", b"N", b"D")
    chunks = list(served.sdk.stream("Go", stop="END", max_tokens=3))
    assert [chunk.text for chunk in chunks] == ["go", "", "EN"]
    assert chunks[-1].finish_reason == "length"


def test_a_character_that_spans_tokens_is_held_until_whole(served):
    spell(served, *(bytes([byte]) for byte in "€!".encode()))
    assert [chunk.text for chunk in served.sdk.stream("Go")] == ["", "", "€", "!", ""]
    assert served.sdk.generate("Go", max_tokens=2).text == ""


def test_a_reply_completes_the_character_that_its_prompt_began(served):
    spell(served, *(bytes([byte]) for byte in "€!".encode()))
    prompt, served.cluster.reply = served.cluster.reply[:2], served.cluster.reply[2:]
    assert served.sdk.generate(prompt).text == "€!"


def test_stop_ids_and_stops_that_spell_a_control_token_end_the_reply(served):
    served.cluster.say("one<|endoftext|> two three")
    assert served.sdk.generate("Go").text == "one two three"
    assert served.sdk.generate("Go", stop="<|endoftext|>").text == "one"
    reply = served.sdk.generate("Go", stop_token_ids=served.cluster.reply[2:3])
    assert (reply.text, reply.token_ids) == ("one", served.cluster.reply[:3])


@pytest.mark.parametrize("end", [0, 2])
def test_any_of_several_end_ids_stops_unless_all_are_ignored(serve, tmp_path, end):
    served = serve(ScriptedCluster(write_text_model(tmp_path, eos_token_id=[2, 0])), http_port=None)
    served.cluster.reply = [100, end, 101, 0, 2, 102]
    client = served.client()
    assert client.generate("Go").token_ids == [100, end]
    ignoring = client.generate("Go", ignore_eos=True, max_tokens=6)
    assert (ignoring.text, ignoring.finish_reason) == ("abc", "length")


def test_a_logit_row_beyond_the_tokenizer_has_no_text(served):
    served.cluster.reply = [served.cluster.tokenizer.size + 1]
    assert served.sdk.generate("Go", logprobs=0).text == ""


def test_detokenize_undoes_tokenize(served):
    text = " Grüße,\r\n 世界 😀"
    assert served.sdk.detokenize(served.sdk.tokenize(text)) == text
