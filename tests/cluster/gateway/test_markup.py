"""Reasoning and tool calls, parsed from a reply however it is split."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.cluster.gateway.markup import Markup, Style

HERMES, LLAMA = Style("may", "hermes"), Style("no", "llama")
TRICKY = '{"q": "a } \\" </tool_call> \\\\", "n": {"m": [1, {}]}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(style, pieces, parallel=True):
    markup = Markup(style, {"f", "g"}, parallel)
    reasoning, content, calls = "", "", {}
    for piece in [*pieces, None]:
        markup.add(piece or "", last=piece is None)
        parts = markup.take()
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            name, arguments = calls.get(part.index, ("", ""))
            calls[part.index] = name + part.name, arguments + part.arguments
    return reasoning, content, list(calls.values())


def untouched(style, text):
    return style, text, ("", text, [])


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        (HERMES, tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), ("", "", [("f", TRICKY)])),
        (HERMES, tagged('{"name": "g"}'), ("", "", [("g", "{}")])),
        (HERMES, tagged('{"name": "g", "arguments": null}'), ("", "", [("g", "{}")])),
        (HERMES, tagged('{"arguments": {"a": "é"}, "name": "f"}'), ("", "", [("f", '{"a": "é"}')])),
        (HERMES, tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), ("", "", [("f", '{"a": 1}')])),
        (
            HERMES,
            "<think>\nhm <tool_call>\n</think>\n\nOne moment.\n"
            + "\n".join(tagged(f'{{"name": "{name}", "arguments": {{}}}}') for name in "fg"),
            ("hm <tool_call>", "One moment.", [("f", "{}"), ("g", "{}")]),
        ),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cut', ("", "", [("f", '{"a": "cut')])),
        (Style("open"), "a < b\n</think>\n\nYes </think>", ("a < b", "Yes </think>", [])),
        (HERMES, "<think>never closed </thi", ("never closed </thi", "", [])),
        (
            LLAMA,
            f' {{"name": "f", "parameters": {TRICKY}}}; {{"name": "g"}}',
            ("", "", [("f", TRICKY), ("g", "{}")]),
        ),
        untouched(HERMES, "  plain <thing> and <tool_ \n"),
        untouched(HERMES, "see " + tagged('{"name": "unknown", "arguments": {}}') + " there"),
        untouched(HERMES, tagged("{not json}")),
        untouched(HERMES, tagged('{"name": ["f"]}')),
        untouched(LLAMA, ' {"answer": {"name": "f"}} and so on'),
        untouched(LLAMA, 'Try {"name": "f", "parameters": {}}'),
    ],
)
def test_joined_deltas_equal_the_plain_parse_wherever_the_text_is_split(style, text, expected):
    assert parse(style, list(text)) == expected
    for cut in range(len(text) + 1):
        assert parse(style, [text[:cut], text[cut:]]) == expected


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    '{"name": "f", "arguments": ',
    *'{}"\\; \na<',
]


@settings(max_examples=400)
@given(
    st.sampled_from([HERMES, LLAMA, Style("open", "hermes")]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.sets(st.integers(0, 120)),
    st.booleans(),
)
def test_any_text_parses_the_same_in_any_pieces(style, text, cuts, parallel):
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert parse(style, pieces, parallel) == parse(style, [text], parallel)


def test_arguments_are_sent_before_the_call_is_complete():
    markup = Markup(HERMES, {"f"})
    markup.add('<tool_call>{"name": "f", "arguments": {"a": "lo')
    assert [(part.name, part.arguments) for part in markup.take().calls] == [("f", '{"a": "lo')]
