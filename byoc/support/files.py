"""Writing a file that the user asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from byoc.support import arguments
from core_ir.errors import OptionError
from json_runtime.system.files import reason_of, replacing


@contextmanager
def writing(path: arguments.PathLike) -> Iterator[BinaryIO]:
    """If that fails, what was at `path` stays."""
    try:
        with replacing(arguments.path("the file to write", path)) as file:
            yield file
    except OSError as error:
        raise OptionError(f"cannot write {path}: {reason_of(error)}") from None
