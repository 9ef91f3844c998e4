"""Turning a request into choices that are ready to run. This is the slow part, and it runs on a thread."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway import conversation as chat
from shardline.cluster.gateway import limits
from shardline.cluster.gateway.access import prefix_scope
from shardline.cluster.gateway.choice import Choice
from shardline.cluster.gateway.detokenize import Detokenizer
from shardline.cluster.gateway.fields import FieldError, Fields, token_ids, typed
from shardline.cluster.gateway.markup import Markup, Style
from shardline.cluster.gateway.models import Model
from shardline.cluster.gateway.options import Options, read_options
from shardline.cluster.gateway.text import too_long
from shardline.cluster.tokens import TokenEvent, TokenRequest

if TYPE_CHECKING:
    from shardline.cluster.gateway.grammar import Guide


@dataclass(frozen=True)
class Request:
    """A request from either API. `fields` holds the SDK's keywords as JSON values, still unchecked."""

    fields: Fields
    tenant: bytes
    prompts: list[tuple[str, Any]] = field(default_factory=list)  # (its field, text or token ids)
    deadline: float | None = None  # on the monotonic clock
    turn: pb.Turn | None = None
    resume: pb.Resume | None = None

    @cached_property
    def conversation(self) -> chat.Conversation | None:
        """None for a request with prompts."""
        given = chat.KEYWORDS & self.fields.values.keys()
        if "messages" in given and not self.prompts:
            return chat.read_conversation(self.fields)
        if not self.prompts:
            raise FieldError("prompt", "must not be empty: give text, token ids or messages")
        if given:
            raise FieldError(min(given), "cannot be used with a prompt")
        return None


@dataclass(frozen=True)
class Job:
    model: Model
    start: pb.Start
    prompts: list[tuple[int, ...]]
    choices: list[Choice]  # those of the first prompt, then those of the next
    guides: dict[int, tuple["Guide", bytes]]  # by choice, with the mask for its next token


def encode_prompts(
    request: Request, model: Model, after: tuple[int, ...] = (), context: int | None = None
) -> list[tuple[int, ...]]:
    """Each prompt's tokens. `after` is what a session holds already."""
    if conversation := request.conversation:
        return [tuple(model.template(bool(conversation.tools)).encode(conversation, after, context))]
    prompts = []
    for path, prompt in request.prompts:
        if isinstance(prompt, list):
            prompts.append(token_ids(prompt, path, model.text.vocabulary))
        else:
            model.text.refuse_if_hopeless(typed(prompt, str, path), path, context)
            prompts.append(tuple(model.text.tokenizer.encode(prompt, continues=bool(after))))
    return prompts


def prepare(request: Request, request_id: str, model: Model, after: tuple[int, ...]) -> Job:
    options = read_options(request.fields, model.text)
    conversation, resume = request.conversation, request.resume
    if (count := options.n * max(len(request.prompts), 1)) > limits.CHOICES:
        raise FieldError("n", f"with this batch, makes {count} choices; the limit is {limits.CHOICES}")
    if request.turn and count > 1:
        raise FieldError("n", "must be 1 in a session")
    for path, given in request.prompts:
        if given in ("", []) and not after:  # a BOS would hide it
            raise FieldError(path, "must not be empty")
        if isinstance(given, list):
            _check_length(path, len(given), options, model)  # before each id is looked at
    if resume:
        _check_resume(resume, count, model)
        prompts = [tuple(resume.start.prompt_token_ids)]
        options = replace(options, sampling=replace(options.sampling, seed=resume.start.seed))
    else:
        encoded = encode_prompts(request, model, after, model.revision.max_context)
        prompts = [after + tokens for tokens in encoded]
    paths = [path for path, _ in request.prompts] or ["messages"]
    for path, prompt in zip(paths, prompts, strict=True):
        _check_prompt("session" if after else path, prompt, options, model)

    style = model.template(bool(conversation.tools)).style(prompts[0]) if conversation else Style()
    if request.fields.get("reasoning_effort", str, "medium") != "medium" and style.thinking != "no":
        hint = 'some models stop reasoning with chat_template_kwargs {"enable_thinking": false}'
        raise FieldError("reasoning_effort", f'must be "medium" while the model reasons; {hint}')
    guide = _guide(options, conversation, style, model)
    start = pb.Start(request_id=request_id, origin=model.origin, seed=options.sampling.seed)
    start.prompt_token_ids.extend(prompts[0])
    job = Job(model, start, prompts, [], {})
    for index in range(count):
        tokens = _token_request(request, job, options, index, guided=guide is not None)
        choice = _choice(index, tokens, options, conversation, style, model)
        if resume:
            _replay(choice, resume.choices[index])
        if guide and not choice.finish:
            own = guide.copy()
            job.guides[index] = own, own.mask_after(choice.tokens)
        job.choices.append(choice)
    return job


def _check_length(path: str, length: int, options: Options, model: Model) -> None:
    context = model.revision.max_context
    if length > context or (length == context and options.max_tokens != 0):
        raise too_long(path, length, context)


def _check_prompt(path: str, prompt: tuple[int, ...], options: Options, model: Model) -> None:
    if not prompt:
        raise FieldError(path, "must not be empty")
    _check_length(path, len(prompt), options, model)
    if max(prompt) >= model.text.vocabulary:
        raise FieldError(path, f"holds the token {max(prompt)}, for which the model has no embedding")


def _guide(
    options: Options, conversation: chat.Conversation | None, style: Style, model: Model
) -> "Guide | None":
    held_to_tools = conversation and conversation.callable and (conversation.must_call or conversation.strict)
    if options.schema is None and not held_to_tools:
        return None
    from shardline.cluster.gateway.grammar import compile_guide

    return compile_guide(model.text, options.schema, conversation, style)


def _token_request(request: Request, job: Job, options: Options, index: int, guided: bool) -> TokenRequest:
    number, choice = divmod(index, options.n)
    prompt, sampling = job.prompts[number], options.sampling
    room = job.model.revision.max_context - len(prompt)
    # A finished grammar allows nothing but an end token, so that ends the reply even under `ignore_eos`.
    end_ids = frozenset() if options.ignore_eos and not guided else job.model.text.end_ids
    return TokenRequest(
        request_id=job.start.request_id,
        prompt=prompt,
        max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
        sampling=sampling if options.seeded else replace(sampling, seed=sampling.seed + number),
        choice=choice,
        stop_ids=tuple(sorted(options.stop_ids | end_ids)),
        logprobs=options.logprobs,
        prompt_logprobs=None if choice else options.prompt_logprobs,
        guided=guided,
        scope=prefix_scope(request.tenant, options.cache_salt),
    )


def _choice(
    index: int,
    request: TokenRequest,
    options: Options,
    conversation: chat.Conversation | None,
    style: Style,
    model: Model,
) -> Choice:
    text, markup = model.text, None
    if conversation is None:
        before = b"".join(text.pieces[token] for token in request.prompt[-4:])
        return Choice(index, request, text, Detokenizer(options.stops, before=before), None)
    if conversation.callable or style.thinking != "no":
        markup = Markup(style, conversation.callable, conversation.parallel)
    return Choice(
        index,
        request,
        text,
        Detokenizer(options.stops, strip_space=text.tokenizer.strips_leading_space),
        markup,
    )


def _check_resume(resume: pb.Resume, count: int, model: Model) -> None:
    if not re.fullmatch("[0-9a-f]{32}", resume.start.request_id):
        raise FieldError("resume.start", "must be the one that the stream began with")
    if len(resume.choices) != count or all(choice.finished for choice in resume.choices):
        raise FieldError("resume.choices", f"must have one entry per choice ({count}), and one unfinished")
    for tokens in (resume.start.prompt_token_ids, *(choice.token_ids for choice in resume.choices)):
        token_ids(tokens[:], "resume.token_ids", model.text.vocabulary)


def _replay(choice: Choice, progress: pb.Progress) -> None:
    """Bring a choice to where its client is, and drop the output, which the client has."""
    tokens = tuple(progress.token_ids[: choice.request.max_tokens])
    if tokens or progress.finished:
        choice.feed(TokenEvent(tokens, finish="stop" if progress.finished else None))
        choice.take()
        choice.request = replace(choice.request, generated=tokens, prompt_logprobs=None)
    if choice.finish and not progress.finished:
        raise FieldError("resume.choices", f"choice {choice.index} had already ended")
