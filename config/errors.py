"""The one error that Shardline shows to a user as a plain message."""


class SetupError(Exception):
    """A model, setting or machine cannot be used. The message names the cause and needs no traceback."""
