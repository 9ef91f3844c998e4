"""The SDK's errors: one class for each gRPC status that a server sends."""

import grpc


class ShardlineError(Exception):
    """A call failed. The message is the server's, and names the field at fault where there is one."""

    code = "INTERNAL"  # the gRPC status

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds, when trying again later can help


class InvalidArgumentError(ShardlineError):
    code = "INVALID_ARGUMENT"


class NotFoundError(ShardlineError):
    code = "NOT_FOUND"


class FailedPreconditionError(ShardlineError):
    code = "FAILED_PRECONDITION"


class ResourceExhaustedError(ShardlineError):
    code = "RESOURCE_EXHAUSTED"


class DeadlineExceededError(ShardlineError):
    code = "DEADLINE_EXCEEDED"


class UnauthenticatedError(ShardlineError):
    code = "UNAUTHENTICATED"


class PermissionDeniedError(ShardlineError):
    code = "PERMISSION_DENIED"


class UnavailableError(ShardlineError):
    code = "UNAVAILABLE"


_BY_CODE: dict[str, type[ShardlineError]] = {kind.code: kind for kind in ShardlineError.__subclasses__()}
_BY_CODE["CANCELLED"] = UnavailableError  # how a server that is shutting down ends its calls


def from_rpc(error: grpc.RpcError, address: str) -> ShardlineError:
    kind = _BY_CODE.get(error.code().name, ShardlineError)
    hint = next(
        (float(value) for key, value in error.trailing_metadata() or () if key == "retry-after"), None
    )
    message = error.details() or error.code().name
    if kind is UnavailableError:
        message = f"{address} is unavailable: {message}"
    return kind(message, hint)
