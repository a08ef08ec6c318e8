"""The errors that reach the user as a plain message."""

from pathlib import Path

# A message for each file or folder that cannot be read.
Problems = dict[Path, str]


class InputError(Exception):
    """Bad usage, or a file that cannot be read or written."""


class TooManyScripts(InputError):
    """A folder has more training scripts than are run unasked."""

    def __init__(self, commands: dict[Path, str]) -> None:
        super().__init__(commands)
        self.commands = commands  # by script, in words

    def __str__(self) -> str:
        heading = f"{len(self.commands)} scripts train, so none was run:"
        listed = [f"   {command}" for command in self.commands.values()]
        advice = "give the command of one after `--`, or as `run` in [tool.safegrad]"
        return "\n".join([heading, *listed, advice])
