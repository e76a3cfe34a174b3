"""What the client raises."""


class ClientError(Exception):
    """A wrong argument, a malformed message, or a request that the server refused. The text names the cause."""


class ServerLost(ClientError):
    """The server cannot be reached, has closed the connection, or has stopped answering."""


class OutOfActions(ClientError):
    """There is no fresh action for this tick."""
