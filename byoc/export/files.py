"""Writing an export's folder."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from core_ir.errors import ArtifactError
from json_runtime.system.files import reason_of, replacing


def write_folder(folder: Path, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
    """Write all the files before replacing any, so that a failure leaves an older export whole."""
    path = folder
    try:
        with ExitStack() as drafts:
            for name, data in files.items():
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = drafts.enter_context(replacing(path))
                draft.writelines([data] if isinstance(data, bytes) else data)
                draft.flush()
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {reason_of(error)}") from None
