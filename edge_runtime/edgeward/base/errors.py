"""Errors that a user can act on. The command line prints each as one line, without a traceback."""

PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)


class EdgewardError(Exception):
    """A failure that the user's input did not cause, such as an unreachable broker."""

    exit_code = 1


class InputError(EdgewardError):
    """An invalid file, bundle or setting. The message names it, the invalid value and the fix."""

    exit_code = 2


def sanitize_text(text: object, max_length: int = 400) -> str:
    """Return `text` as one line that is safe for a log or a terminal.

    The text is truncated to `max_length` characters, and unprintable characters are then escaped.
    """
    line = str(text)
    if len(line) > max_length:
        line = line[: max_length - 3] + "..."
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
