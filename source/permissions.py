"""A file's owner, mode and extended attributes, which a patch has to respect and to keep."""

import errno
import os
import stat
from pathlib import Path


def is_read_only(path: Path) -> bool:
    # The system lets root write anything, and most containers run as root.
    if os.geteuid() == 0 and not path.stat().st_mode & stat.S_IWUSR:
        return True
    return not os.access(path, os.W_OK)


def copy_permissions(original: Path, copy: Path) -> bool:
    """False if the copy could not be given them all, as only root may give a file away."""
    status = original.stat()
    try:
        os.chown(copy, status.st_uid, status.st_gid)
        # Python reads extended attributes only on Linux.
        if not hasattr(os, "listxattr"):
            return False
        _copy_attributes(original, copy)
    except OSError:
        return False
    finally:
        # Last, since a change of owner clears the set-user-ID bit.
        os.chmod(copy, stat.S_IMODE(status.st_mode))
    return True


def _copy_attributes(original: Path, copy: Path) -> None:
    """An ACL is one of them. A new file may have inherited its folder's, which the original lacks."""
    wanted = _attributes(original)
    present = _attributes(copy)
    for name in present.keys() - wanted.keys():
        os.removexattr(copy, name)
    for name, value in wanted.items():
        if present.get(name) != value:
            os.setxattr(copy, name, value)


def _attributes(path: Path) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return {}
        raise
