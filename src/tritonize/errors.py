"""The errors that tritonize raises on purpose."""


class TritonizeError(Exception):
    """A failure whose message is complete: the command line prints it without a traceback."""


class InputError(TritonizeError):
    """Bad usage or unreadable input. The message names the cause, the place and what to do."""
