"""`--help` leads each kind of user to their commands."""

import re

import pytest
from typer.main import get_command

from reasoning_grpo.cli import app
from tests.processes import ROOT

COMMANDS = get_command(app).commands
BENCHMARKS = [path.stem for path in (ROOT / "configs/benchmarks").glob("*.yaml")]


@pytest.fixture
def help_text(cli, monkeypatch):
    def at_80_columns(*command):
        monkeypatch.setenv("COLUMNS", "80")
        status, out, _ = cli(*command, "--help")
        assert status == 0
        return out

    return at_80_columns


def letters(text):
    return "".join(text.split())


def test_every_command_is_in_one_users_section(help_text):
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", help_text(), re.MULTILINE))
    assert list(sections) == ["Options", "Run", "Tune", "Submit", "Review"]
    names = {user: re.findall(r"^  (\w\S*)", text, re.MULTILINE) for user, text in sections.items()}
    assert sorted(name for section in names.values() for name in section) == sorted(COMMANDS)
    for user, name in [("Run", "run"), ("Tune", "bench"), ("Submit", "package"), ("Review", "replay")]:
        assert name in names[user]


@pytest.mark.slow
def test_no_description_is_truncated(help_text):
    text = help_text()
    assert max(map(len, text.splitlines())) <= 80
    for name, command in COMMANDS.items():
        assert letters(name + command.help) in letters(text)


@pytest.mark.slow
@pytest.mark.parametrize("command", [[], ["run"], ["plan"]])
def test_the_benchmarks_are_named(help_text, command):
    assert "tiny" in BENCHMARKS
    assert set(BENCHMARKS) <= set(re.findall(r"\w+", help_text(*command)))
