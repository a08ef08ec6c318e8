"""The questions of `--interactive`. They go to stderr, so that stdout can still hold a diff or JSON."""

import sys
from collections.abc import Sequence

from ..repair.report import Result
from ..source.text import Sources
from .output import terminal, text

ANSWERS = {
    "yes": "take this patch",
    "no": "leave it out",
    "all": "take it and every later one",
    "quit": "leave out this one and every later one",
}


class Prompts:
    """A `Reviewer` at the terminal."""

    def __init__(self) -> None:
        self.standing_answer: bool | None = None
        self.original: Sources = {}

    def choose(self, alternatives: Sequence[Result]) -> int:
        if self.standing_answer is not None:
            return 0
        numbers = {str(number): f"review alternative {number}" for number in range(1, len(alternatives) + 1)}
        for number, result in zip(numbers, alternatives, strict=True):
            terminal.show(["", f"Alternative {number}:"], sys.stderr)
            self._present(result)
        answer = self._ask("Which one?", {**numbers, "quit": "take none, nor any later patch"})
        return 0 if answer == "quit" else int(answer) - 1

    def decide(self, readings: Sequence[Result]) -> int | None:
        # "all" accepts verified patches. It does not say what the program means.
        if self.standing_answer is False:
            return None
        standing = self.standing_answer
        numbers = {str(number): f"review reading {number}" for number in range(1, len(readings) + 1)}
        for number, result in zip(numbers, readings, strict=True):
            terminal.show(["", f"Reading {number}:"], sys.stderr)
            self._present(result)
        others = {"none": "leave this program as it is", "quit": "take none, nor any later patch"}
        answer = self._ask("Which one did you mean?", {**numbers, **others})
        self.standing_answer = False if answer == "quit" else standing
        return None if answer in others else int(answer) - 1

    def accepts(self, part: Result) -> bool:
        if self.standing_answer is not None:
            return self.standing_answer
        terminal.show([""], sys.stderr)
        self._present(part)
        return self._ask("Apply this patch?", ANSWERS) in ("yes", "all")

    def _ask(self, question: str, answers: dict[str, str]) -> str:
        while True:
            print(f"{question} [{'/'.join(answers)}] ", end="", file=sys.stderr, flush=True)
            typed = (sys.stdin.readline() or "quit").strip().lower()
            for answer in answers:
                if typed and answer.startswith(typed):
                    self.standing_answer = {"all": True, "quit": False}.get(answer)
                    return answer
            terminal.show((f"   {answer:5} {meaning}" for answer, meaning in answers.items()), sys.stderr)

    def _present(self, result: Result) -> None:
        # Findings have their places in the sources as they were before the first patch.
        self.original = self.original or result.before
        terminal.show(text.result_lines(result, self.original), sys.stderr)
        terminal.show_diff(text.diff_lines(result), sys.stderr)
