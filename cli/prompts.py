"""The questions for a user at a terminal. They go to stderr, so that stdout can still hold a diff or JSON."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..repair.report import Result
from ..source.text import Sources
from .output import terminal, text

ANSWERS = {
    "yes": "take this patch",
    "no": "leave it out",
    "all": "take it and every later one",
    "quit": "leave out this one and every later one",
}
QUIT_CHOOSING = "take none, nor any later patch"
# The answers that also hold for every later patch, and whether they accept it.
STANDING_ANSWERS = {"all": True, "quit": False}


def pick_scripts(commands: Mapping[Path, str]) -> list[Path]:
    """Asks which of many training scripts to run. `commands` has the command of each, in words."""
    by_number = {str(number): script for number, script in enumerate(commands, start=1)}
    listed = [f"{number:>4}  {commands[script]}" for number, script in by_number.items()]
    terminal.show([f"{len(commands)} scripts train:", *listed], sys.stderr)
    while True:
        typed = _answer_to("Which ones should run?", ("numbers", "all", "quit"))
        numbers = typed.replace(",", " ").split()
        if typed and "all".startswith(typed):
            return list(commands)
        if typed and "quit".startswith(typed):
            return []
        if numbers and all(number in by_number for number in numbers):
            return [by_number[number] for number in numbers]
        terminal.show([f"   type numbers from 1 to {len(commands)}, such as `1 3`"], sys.stderr)


def _answer_to(question: str, answers: Sequence[str]) -> str:
    print(f"{question} [{'/'.join(answers)}] ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip().lower() if line else "quit"  # Ctrl-D gives no line at all.


class Prompts:
    """A `Reviewer` at the terminal."""

    def __init__(self, reviews_patches: bool) -> None:
        """It asks what the program means in either case."""
        self.standing_answer: bool | None = None if reviews_patches else True
        self.original: Sources = {}

    def decide(self, readings: Sequence[Result]) -> int | None:
        # "all" accepts verified patches. It does not say what the program means.
        if self.standing_answer is False:
            return None
        numbers = self._present_numbered(readings)
        refusals = {"none": "leave this program as it is", "quit": QUIT_CHOOSING}
        answer = self._ask("Which one did you mean?", {**numbers, **refusals})
        return None if answer in refusals else int(answer) - 1

    def accepts(self, part: Result) -> bool:
        if self.standing_answer is not None:
            return self.standing_answer
        terminal.show([""], sys.stderr)
        self._present(part)
        return self._ask("Apply this patch?", ANSWERS) in ("yes", "all")

    def _ask(self, question: str, answers: dict[str, str]) -> str:
        """Asks until the start of an answer is typed. `answers` has what each one means."""
        while True:
            typed = _answer_to(question, list(answers))
            for answer in answers:
                if typed and answer.startswith(typed):
                    self.standing_answer = STANDING_ANSWERS.get(answer, self.standing_answer)
                    return answer
            legend = [f"   {answer:5} {meaning}" for answer, meaning in answers.items()]
            terminal.show(legend, sys.stderr)

    def _present_numbered(self, results: Sequence[Result]) -> dict[str, str]:
        """Returns the answers that pick one of them."""
        answers = {}
        for number, result in enumerate(results, start=1):
            terminal.show(["", f"Patch {number}:"], sys.stderr)
            self._present(result)
            answers[str(number)] = f"take patch {number}"
        return answers

    def _present(self, result: Result) -> None:
        # Findings have their places in the sources as they were before the first patch.
        self.original = self.original or result.before
        terminal.show(text.result_lines(result, self.original), sys.stderr)
        terminal.show(text.diff_lines(result), sys.stderr)
