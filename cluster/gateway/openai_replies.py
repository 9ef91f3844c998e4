"""The service's chunks, in OpenAI's shapes."""

import json
import time
from typing import Any

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway.conversation import Json
from shardline.cluster.gateway.detokenize import Detokenizer
from shardline.cluster.gateway.job import Job
from shardline.cluster.gateway.openai_requests import Call

dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Writer:
    """Writes one request's reply, whole or as server-sent events."""

    def __init__(self, call: Call, job: Job) -> None:
        self._call = call
        self._job = job
        self._n = len(job.choices) // len(job.prompts)
        self._begun: set[int] = set()
        self._offsets: dict[int, _Offsets] = {}
        self._scores: dict[int, Any] = {}  # each prompt's logprobs, which only its first choice carries
        self._choice = self._chat_choice if call.chat else self._completion_choice
        revision = job.model.revision
        chat_kind = "chat.completion.chunk" if call.stream else "chat.completion"
        head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{job.start.request_id}",
            "object": chat_kind if call.chat else "text_completion",
            "created": int(time.time()),
            "model": revision.name,
            "system_fingerprint": f"revision-{revision.number}-kv-{revision.kv_tier}",
        }
        self._head = dump(head)[:-1] + ',"choices":['

    def whole(self, chunks: list[pb.Chunk], usage: pb.Usage) -> str:
        choices = ",".join([dump(self._choice(chunk)) for chunk in chunks])
        return f'{self._head}{choices}],"usage":{_usage(usage)}}}'

    def events(self, chunk: pb.Chunk) -> str:
        """Nothing, if the chunk's tokens are all held back."""
        news = (
            chunk.text or chunk.finish_reason or chunk.reasoning_content or chunk.tool_calls or chunk.logprobs
        )
        if not news and chunk.index in self._begun:
            return ""
        events = f"data: {self._head}{dump(self._choice(chunk))}]}}\n\n"
        if chunk.finish_reason and chunk.HasField("usage"):
            if self._call.stream_usage:
                events += f'data: {self._head}],"usage":{_usage(chunk.usage)}}}\n\n'
            events += "data: [DONE]\n\n"
        return events

    def _common(self, chunk: pb.Chunk) -> Json:
        choice: Json = {"index": chunk.index, "logprobs": None, "finish_reason": chunk.finish_reason or None}
        if chunk.finish_reason and chunk.HasField("dry"):
            dry = chunk.dry
            choice["dry"] = {
                field.name: None if field.has_presence and not dry.fires else getattr(dry, field.name)
                for field in dry.DESCRIPTOR.fields
            }
        if self._call.prompt_logprobs and chunk.prompt_logprobs:
            choice["prompt_logprobs"] = [None, *map(self._chat_logprob, chunk.prompt_logprobs)]
        self._begun.add(chunk.index)
        return choice

    def _chat_choice(self, chunk: pb.Chunk) -> Json:
        stream = self._call.stream
        message: Json = {} if chunk.index in self._begun else {"role": "assistant", "content": ""}
        if chunk.text:
            message["content"] = chunk.text
        if chunk.reasoning_content:
            message["reasoning_content"] = chunk.reasoning_content
        if chunk.tool_calls:
            message["tool_calls"] = [_tool_call(call, stream) for call in chunk.tool_calls]
            if not stream and not chunk.text:
                message["content"] = None
        choice = self._common(chunk)
        choice["delta" if stream else "message"] = message
        if self._call.logprobs:
            choice["logprobs"] = {"content": [self._chat_logprob(entry) for entry in chunk.logprobs]}
        return choice

    def _chat_logprob(self, entry: pb.Logprob) -> Json:
        spellings = self._job.model.text.spellings
        own, *top = [
            {"token": each.token, "logprob": each.logprob, "bytes": list(spellings[each.token_id])}
            for each in (entry, *entry.top)
        ]
        return {**own, "top_logprobs": top}

    def _completion_choice(self, chunk: pb.Chunk) -> Json:
        text, number = self._job.model.text, chunk.index // self._n
        echoes = self._call.echo and chunk.index not in self._begun
        choice = self._common(chunk)
        prompt, echoed = self._job.prompts[number], ""
        if echoes:
            given = self._call.request.prompts[number][1]
            echoed = given if isinstance(given, str) else text.tokenizer.decode(prompt, control=True)
        choice["text"] = echoed + chunk.text
        if not self._call.logprobs:
            return choice
        rows: list[tuple[str, float | None, Json | None, int]] = []
        if echoes:
            scores = self._scores.setdefault(number, chunk.prompt_logprobs)
            spelled = [text.spellings[token] for token in prompt]
            if prompt[0] == text.tokenizer.bos_id and not echoed.startswith(text.names[prompt[0]]):
                spelled[0] = b""  # the tokenizer added it
            offsets = _Offsets(0, strip_space=text.tokenizer.strips_leading_space)
            rows.append((text.names[prompt[0]], None, None, offsets.place(spelled[0])))
            rows += [
                _row(entry, offsets.place(piece)) for entry, piece in zip(scores, spelled[1:], strict=True)
            ]
        offsets = self._offsets.setdefault(chunk.index, _Offsets(len(echoed)))
        rows += [_row(entry, offsets.place(text.pieces[entry.token_id])) for entry in chunk.logprobs]
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        choice["logprobs"] = {name: [row[at] for row in rows] for at, name in enumerate(columns)}
        return choice


class _Offsets:
    """Where each token starts in a text, in characters."""

    def __init__(self, start: int, strip_space: bool = False) -> None:
        self._length = start
        self._detokenizer = Detokenizer(strip_space=strip_space)

    def place(self, piece: bytes) -> int:
        start = self._length
        self._length += len(self._detokenizer.add(piece))
        return start


def _row(entry: pb.Logprob, offset: int) -> tuple[str, float, Json, int]:
    top: Json = {}
    for each in (*entry.top, entry):
        top.setdefault(each.token, each.logprob)
    return entry.token, entry.logprob, top, offset


def _tool_call(call: pb.ToolCall, stream: bool) -> Json:
    part: Json = {"index": call.index} if stream else {}
    if not call.name:
        return part | {"function": {"arguments": call.arguments}}
    return part | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _usage(usage: pb.Usage) -> str:
    return dump(
        {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
    )
