"""The one gate through which the user's files are changed."""

from .errors import InputError
from .permissions import is_read_only
from .replacing import replace_files
from .text import SourceFile, Sources, changed_files, shown


def write_patch(old: Sources, new: Sources) -> None:
    """Writes every changed file, or none of them."""
    files = changed_files(old, new)
    try:
        for file in files:
            if obstacle := _obstacle(old[file.path], file):
                raise InputError(f"{shown(file.path)} {obstacle}, so nothing was written")
        replace_files({file.path: file.encode() for file in files})
    except OSError as error:
        raise InputError(f"the patch cannot be written, so no file was changed: {error}") from None


def _obstacle(old: SourceFile, new: SourceFile) -> str | None:
    if not new.parses():
        return "would not parse with the patch"
    stored = old.path.read_bytes()
    if not old.is_stored_as(stored):
        return "changed while safegrad ran"
    if stored != old.encode():
        return f"has characters that {old.encoding} would store differently"
    if is_read_only(old.path):
        return "is read-only"
    return None
