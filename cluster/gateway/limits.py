"""The most that one request, or all of them, may ask. docs/api.md lists these."""

BODY_BYTES = 8 << 20
HEADER_BYTES = 64 << 10  # of headers that have not ended yet
CHOICES = 128  # n, times the prompts of a batch
STOPS = 32  # also DRY's string breakers
STOP_CHARACTERS = 256
TOKEN_LIST = 1024  # stop ids, biased ids and breaker ids, each
TOP_LOGPROBS = 20
MESSAGES = 4096
TOOLS = 128
TOOLS_BYTES = 256 << 10
SCHEMA_BYTES = 64 << 10  # also chat_template_kwargs
JSON_DEPTH = 64
NAME_CHARACTERS = 256  # a session's name, a cache salt
TEMPLATE_SECONDS = 10
OPEN_CHOICES = 4096  # in one gateway, those whose clients have stopped reading included
UNREAD_CALLS = 32768  # that gRPC has received, and the gateway has not looked at yet
