"""Whether a text can be parsed within the process's limit on memory."""

import contextlib
import re
import resource
from itertools import islice

BYTES_PER_TOKEN = 500  # at the parser's peak, as measured on long lists
# Near enough to Python's tokens, and much quicker than `tokenize`.
TOKEN = re.compile(r"""(?s:'{3}.*?'{3}|"{3}.*?"{3})|'[^'\n]*'|"[^"\n]*"|#.*|[\w.]+|\S""")


def is_too_large_to_parse(text: str) -> bool:
    """The parser takes long to fill the memory, and leaves Python too little to go on with."""
    spare = _spare_bytes()
    if spare is None:
        return False
    most_tokens = max(spare, 0) // BYTES_PER_TOKEN
    if len(text) <= most_tokens:
        return False
    return any(islice(TOKEN.finditer(text), most_tokens, None))


def _spare_bytes() -> int | None:
    """None without a limit, such as that of `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    used = 0
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as stream:
        used = int(stream.read().split()[0]) * resource.getpagesize()
    return limit - used
