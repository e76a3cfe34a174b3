"""The wire format of the robot's client, with its errors raised as wamkit's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from wamkit.client import ClientError, wire
from wamkit.configs.errors import UserError


@contextmanager
def as_user_error() -> Iterator[None]:
    """Turns a `ClientError` in the block into a `UserError`, which the client cannot import."""
    try:
        yield
    except ClientError as error:
        raise UserError(str(error)) from None


pack = as_user_error()(wire.pack)
unpack = as_user_error()(wire.unpack)
