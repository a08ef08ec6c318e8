"""The live line, through a real pseudo-terminal."""

import os
import pty
import sys
import termios

import pytest

from safegrad.cli.output import terminal

ERASE = "\r\x1b[2K"


@pytest.fixture
def screen(monkeypatch):
    """A function from what to show to all that a terminal of 30 columns gets."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")

    def shown(*messages, keeps_all=False):
        reader, writer = pty.openpty()
        termios.tcsetwinsize(writer, (24, 30))
        with open(writer, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            with terminal.progress(keeps_all) as progress:
                for message in messages:
                    progress(message)
            print("$", end="", file=stream, flush=True)
            received = b""
            while not received.endswith(b"$"):
                received += os.read(reader, 4096)
        os.close(reader)
        return received.decode().replace("\r\n", "\n").removesuffix("$")

    return shown


def test_each_candidate_replaces_the_last_and_none_stays(screen):
    expected = f"found it\ntrying: a{ERASE}trying: b{ERASE}running\ntrying: c{ERASE}"
    assert screen("found it", "trying: a", "trying: b", "running", "trying: c") == expected


def test_the_live_line_neither_wraps_nor_steers_the_terminal(screen):
    assert screen("trying: \x1b[2J\n" + "字" * 30) == f"trying: \\x1b[2J\\n{'字' * 4} ...{ERASE}"


def test_beside_a_log_and_in_a_pipe_every_line_stays(screen, capsys):
    assert screen("trying: a", "trying: b", keeps_all=True) == "trying: a\ntrying: b\n"
    with terminal.progress(keeps_all=False) as progress:
        progress("trying: a")
    assert capsys.readouterr().err == "trying: a\n"
