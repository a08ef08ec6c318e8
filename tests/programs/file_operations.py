"""Does a seeded random sequence of file operations in the current folder, and prints all that it sees.

It runs on every Python that a project may use.
"""

import bz2
import errno
import glob
import os
import random
import shutil
import stat
import sys
import tempfile
from pathlib import Path

NAMES = ("a", "b", "c", "link")
OPERATIONS = 400
draw = random.Random(int(sys.argv[1]))
top = os.getcwd()


def path():
    """Mostly a short one, which is likely to exist."""
    parts = draw.choices(NAMES, k=draw.choice((1, 1, 1, 2, 2, 3)))
    return os.path.join(draw.choice(("", "", ".", top)), *parts)


def put(name, mode):
    with open(name, mode) as stream:
        stream.write(f"text {draw.random():.2f}")
        return stream.name


def put_by_descriptor(name):
    flags = os.O_WRONLY | draw.choice((0, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_TRUNC, os.O_APPEND))
    descriptor = os.open(name, flags, 0o644)
    os.write(descriptor, b"raw")
    os.close(descriptor)


def put_atomically(name):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as stream:
        stream.write("whole")
    try:
        os.replace(stream.name, name)
    except OSError as error:
        os.remove(stream.name)
        return error.errno
    return None


def compress(name):
    with bz2.open(name, "wb") as stream:
        stream.write(b"packed")
    with bz2.open(name) as stream:
        return stream.read()


def look_from(name):
    os.chdir(name)
    try:
        return os.getcwd(), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(top)


def status(result):
    is_file = stat.S_ISREG(result.st_mode)
    return stat.filemode(result.st_mode), is_file and result.st_size


def scan(name):
    with os.scandir(name) as entries:
        return sorted((each.path, each.is_dir(), each.is_file(), each.is_symlink()) for each in entries)


def tree():
    found = []
    for folder, folders, files in os.walk("."):
        for name in (os.path.join(folder, each) for each in folders + files):
            found.append((name, status(os.lstat(name)), os.path.isfile(name) and Path(name).read_bytes()))
    return sorted(found)


ON_ONE = {
    "write": lambda name: put(name, draw.choice(("w", "a", "x", "r+"))),
    "descriptor": put_by_descriptor,
    "atomic": put_atomically,
    "bz2": compress,
    "write_text": lambda name: Path(name).write_text("pathlib"),
    "touch": lambda name: Path(name).touch(),
    "read": lambda name: Path(name).read_bytes(),
    "truncate": lambda name: os.truncate(name, 2),
    "chmod": lambda name: os.chmod(name, draw.choice((0o700, 0o755))),
    "mkdir": lambda name: Path(name).mkdir(),
    "makedirs": lambda name: os.makedirs(name, exist_ok=True),
    "unlink": lambda name: Path(name).unlink(),
    "rmdir": os.rmdir,
    "rmtree": lambda name: shutil.rmtree(name, ignore_errors=True),
    "symlink": lambda name: os.symlink(draw.choice(NAMES), name),
    "readlink": os.readlink,
    "resolve": os.path.realpath,
    "stat": lambda name: status(Path(name).stat()),
    "access": lambda name: (os.access(name, os.R_OK), os.path.lexists(name)),
    "iterdir": lambda name: sorted(Path(name).iterdir()),
    "scandir": scan,
    "glob": lambda name: sorted(glob.glob(os.path.join(name, "*"))),
    "Path.glob": lambda name: sorted(Path(name).glob("*/*")),
    "rglob": lambda name: sorted(Path(name).rglob("a")),
    "chdir": look_from,
}
ON_TWO = {"replace": os.replace, "rename": lambda old, new: Path(old).rename(new), "copy": shutil.copy2}

for _ in range(OPERATIONS):
    label, operation = draw.choice([*ON_ONE.items(), *ON_TWO.items()])
    paths = [path(), path()] if label in ON_TWO else [path()]
    try:
        seen = operation(*paths)
    except OSError as error:
        seen = type(error).__name__, errno.errorcode.get(error.errno), error.filename
    print(label, paths, seen)
print(tree())
