"""Finds the tokens and passwords of a command, and hides them in text that CI may publish."""

import ast
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

from ...source.text import Sources

HIDDEN = "***"

# How the name of a secret ends: `--hf-token`, `db.password`, `PGPASSWORD`. Not `--tokenizer` or `--max-tokens`.
SECRET_NAME = re.compile(
    r"""(?ix)
    (?: token | passw(?:or)?d | passphrase | secret | credentials? | authorization | bearer | cookie | signature
      | (?:api|access|secret|private|account) key | webhook (?:[-_.]?url)? | connection [-_.]? string
      | (?<![a-z]) (?: key | pass | pwd? | pat | auth | creds | jwt | sig | dsn | login )
    ) (?: [-_.]? (?: id | value | \d+ ) )? $"""
)
# The shell's own variables for folders.
NOT_SECRET = ("PWD", "OLDPWD")
# curl's `-u name:password`.
USER_FLAGS = ("-u", "--user")
# Inside a word, as in JSON, a header, a list of Hydra's or a URL's query. It only looks ahead, since pairs may nest.
PAIR = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?\s*[=:]\s*(?P<value>"[^"]*"|'[^']*'|[^\s"',;&}\]]+))""",
)
# What shows that it is a secret wherever it stands, as in the command of a child process.
EVIDENT = (
    re.compile(r"://[^\s/@:]*:(?P<value>[^\s/]+)@"),
    re.compile(r"(?i)https?://(?P<value>[^\s/@:]{12,})(?::[^\s/]*)?@"),
    re.compile(r"(?:\bBearer|(?i:authorization)\W+(?i:basic|token)) +(?P<value>(?=[a-z]*[A-Z0-9_-])[\w.~+/=-]{8,})"),
    re.compile(r"hooks\.slack\.com/services/(?P<value>[\w/]+)"),
    re.compile(r"\b(?P<value>(?:hf_|gh[opsur]_|github_pat_|sk-|glpat-|xox[a-z]-)[\w-]*[A-Za-z0-9]{20}[\w-]*)"),
    re.compile(r"\b(?P<value>A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"),
)
FLAG = re.compile(r"""(?<![\w-])(?P<name>--[\w.-]+)(?:=|\ (?=[^-]))['"]*(?P<value>[^\s'"`]+)""")
SHELL_OPERATORS = ";&|()<>"

# Quoting and escaping change a secret's punctuation, and leave its letters and digits.
LETTERS = re.compile(r"[A-Za-z0-9]+")
PUNCTUATION = r"(?:%[0-9A-Fa-f]{2}|\\(?:u[0-9a-f]{4}|x[0-9a-f]{2}|[nrt])|[^A-Za-z0-9])+?"
# A message that was shortened may hold only a part of a secret. This many characters in a row count as one.
FRAGMENT = 12
SHORTEST_SECRET = 4
SWITCHES = ("true", "false", "none", "null", "auto")

Extent = tuple[int, int]


class Secret(NamedTuple):
    name: str  # empty if it has none
    value: str


class Secrets:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], sources: Sources) -> None:
        """The environment counts too, since `sh -c` may expand it into the command."""
        self.sources = sources
        found = set(_in_words(command))
        for name, value in environment.items():
            found.update(_evident(value))
            if _is_secret_name(name) and name not in NOT_SECRET:
                found.add(Secret(name, value))
        found |= {Secret(name, unquote(value)) for name, value in found}

        self.patterns = [self._pattern(secret) for secret in found if secret.value.strip()]
        fragments = {fragment for secret in found for _, fragment in _fragments(secret.value)}
        self.fragments = {fragment for fragment in fragments if fragment not in self._paths}

    def hide(self, text: str) -> str:
        pieces = []
        shown_from = 0
        for start, end in sorted(self._extents(text)):
            if start > shown_from or not pieces:
                pieces += [text[shown_from:start], HIDDEN]
            shown_from = max(shown_from, end)
        return "".join(pieces) + text[shown_from:]

    def _extents(self, text: str) -> Iterator[Extent]:
        for pattern in (*self.patterns, *EVIDENT):
            for match in pattern.finditer(text):
                yield match.span("value")
        for match in FLAG.finditer(text):
            if _is_secret_name(match["name"]):
                yield match.span("value")
        if self.fragments:
            for start, fragment in _fragments(text):
                if fragment in self.fragments:
                    yield start, start + FRAGMENT

    def _pattern(self, secret: Secret) -> re.Pattern[str]:
        value = _however_quoted(secret.value)
        if secret.name and self._is_ordinary(secret.value):
            return re.compile(rf"{re.escape(secret.name)}[\s=:'\"\\]+(?P<value>{value})(?![A-Za-z0-9])")
        if self._is_ordinary(secret.value):
            return re.compile(rf":(?P<value>{value})(?![A-Za-z0-9])")
        return re.compile(f"(?P<value>{value})")

    def _is_ordinary(self, value: str) -> bool:
        """As the `loss` of `--sort-key loss`. Hiding that everywhere would garble the report's code and paths."""
        if len(value) < SHORTEST_SECRET or value.lower() in SWITCHES or value in self._paths:
            return True
        return value.isidentifier() and value in self._names_of(value)

    @cached_property
    def _paths(self) -> str:
        return "\n".join(map(str, self.sources))

    def _names_of(self, word: str) -> set[str | None]:
        """The variables and attributes of the files that hold this word."""
        trees = (file.tree for file in self.sources.values() if word in file.text)
        nodes = (node for tree in trees for node in ast.walk(tree))
        return {getattr(node, field, None) for node in nodes for field in ("id", "attr")}


def _in_words(words: Sequence[str]) -> Iterator[Secret]:
    for name, value in pairwise(words):
        is_name = bool(re.fullmatch(r"[\w.+-]+", name))
        if is_name and _is_secret_name(name) and not value.startswith("--"):
            yield Secret(name, value)
        elif name in USER_FLAGS and ":" in value:
            yield Secret("", value.partition(":")[2])
    for word in words:
        yield from _in_word(word)


def _in_word(word: str) -> Iterator[Secret]:
    yield from _evident(word)
    for pair in PAIR.finditer(word):
        if _is_secret_name(pair["name"]):
            yield Secret(pair["name"], pair["value"].strip("'\""))

    # The word may be a whole command, as after `sh -c`.
    inner = _split(word)
    if inner != [word]:
        yield from _in_words(inner)
    name, _, value = word.partition("=")
    is_assignment = bool(value and re.fullmatch(r"[\w.+~/@-]+", name))
    if is_assignment and _is_secret_name(name):
        yield Secret(name, value.strip("'\""))
    elif is_assignment:
        yield from _in_word(value)


def _split(word: str) -> list[str]:
    lexer = shlex.shlex(word, posix=True, punctuation_chars=SHELL_OPERATORS)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:  # A quote is not closed, so it is no shell command.
        return word.split()


def _evident(text: str) -> Iterator[Secret]:
    for pattern in EVIDENT:
        for match in pattern.finditer(text):
            yield Secret("", match["value"])


def _is_secret_name(name: str) -> bool:
    with_words_apart = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return bool(SECRET_NAME.search(name) or SECRET_NAME.search(with_words_apart))


def _however_quoted(value: str) -> str:
    letters = LETTERS.findall(value)
    between = LETTERS.split(value)
    if len("".join(letters)) < SHORTEST_SECRET:
        return "|".join(map(re.escape, (value, shlex.quote(value), repr(value), ascii(value))))
    # Without its punctuation, the `<pad>` of `--pad-token` would be an ordinary word.
    before, after = (PUNCTUATION if text else "" for text in (between[0], between[-1]))
    return f"{re.escape(value)}|{before and '[^A-Za-z0-9]'}{PUNCTUATION.join(letters)}{after}"


def _fragments(text: str) -> Iterator[tuple[int, str]]:
    for start in range(len(text) - FRAGMENT + 1):
        yield start, text[start : start + FRAGMENT]
