"""What every page must keep true: its links, its paths, its keys and the form of its commands."""

import doctest
import re
import shutil

import pytest
import typer

from reasoning_grpo.cli import app
from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import KEYS
from tests.guides import pages
from tests.guides.pages import DOCS, PAGES, ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=pages.name_of)
COMMANDS = typer.main.get_command(app).commands
TAKE_ANY_KEY = ("plan", "doctor", "bench", "evaluate", "review", "replay")  # they make no submission
OF_OTHER_PROJECTS = (
    "tests/e2e/long/test_qwen2.5_0.5B_gsm8k.py",
    "examples/math/gsm8k_grpo.yaml",
    "examples/math/README.md",
)
SECTIONS = {name.partition(".")[0] for name in KEYS if "." in name}


@every_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", pages.prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in pages.anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in DOCS.rglob("*.md") if f"]({pages.name_of(page)}) |" not in readme] == []


@every_page
def test_named_files_of_the_checkout_exist(page):
    folders = "reasoning_grpo|scripts|examples|configs|perf|tests"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and path not in OF_OTHER_PROJECTS] == []


@every_page
def test_named_keys_exist(page):
    words = [word for span in pages.code_spans(page) for word in span.split()]
    names = [found[0] for word in words if (found := re.match(r"[a-z]+\.[a-z]\w*", word))]
    keys = [name for name in names if name.partition(".")[0] in SECTIONS]
    assert [key for key in keys if key not in KEYS and not key.endswith((".jsonl", ".safetensors", ".json"))] == []


@every_page
def test_python_sessions_print_what_is_shown(page):
    for language, text in pages.BLOCK.findall(page.read_text()):
        if language == "pycon":
            session = doctest.DocTestParser().get_doctest(text, {}, page.name, None, None)
            assert doctest.DocTestRunner().run(session).failed == 0


@every_page
def test_commands_parse_and_their_settings_are_valid(page, workplace, cli, monkeypatch):
    pages.save_files(page, workplace)
    stand_in_for_results(workplace, monkeypatch)
    for command in [*pages.commands(page), *pages.inline_commands(page)]:
        if command.arguments is None:
            continue
        print(command.line)
        if command.status == 2:  # it is refused at once, so it can really run
            assert cli(*command.arguments) == (2, "", command.output)
        elif "--help" in command.arguments:
            assert cli(*command.arguments)[0] == 0
        else:
            validate(*command.arguments)


@pytest.mark.parametrize(
    "line",
    [
        "run puzzle --rounds 3",
        "run puzzle max_step=3",
        "run puzzle selection.candidates=16",
        "tune puzzle rollout.segments=1,many",
        "review example.tar.gz system=2xh100",
        "replay",
    ],
)
def test_a_stale_command_would_be_noticed(line):
    with pytest.raises(Exception) as raised:
        validate(*line.split())
    assert type(raised.value).__name__ in ("NoSuchOption", "MissingParameter", "BadInput", "InvalidConfig")


def stand_in_for_results(folder, monkeypatch):
    """Write the files that later commands take from a run, from `tune` and from `calibrate`."""
    (folder / "first").mkdir()
    shutil.copy(ROOT / "configs/benchmarks/puzzle.yaml", folder / "first/config.yaml")
    shutil.copy(ROOT / "configs/systems/1xh100.yaml", folder / "tuned.yaml")
    (folder / "benchmarks").mkdir()
    gsm8k = (ROOT / "configs/benchmarks/gsm8k.yaml").read_text()
    (folder / "benchmarks/acme_math.yaml").write_text(gsm8k.replace("benchmark: gsm8k", "benchmark: acme_math"))
    monkeypatch.setenv("REASONING_GRPO_BENCHMARKS", "benchmarks")


def validate(name, *arguments):
    """Parse a command as the command line does, and load the config that it names."""
    parsed = COMMANDS[name].make_context(name, list(arguments)).params
    given = [*(parsed.get("arguments") or ())]
    benchmark = given.pop(0) if given and "=" not in given[0] else "tiny"
    given += [word for word in (*parsed.get("packages", ()), *(parsed.get("overrides") or ())) if "=" in word]
    settings = dict(word.split("=", 1) for word in given)
    if name in TAKE_ANY_KEY:
        settings.setdefault("division", "open")
    if name == "tune":  # it tries each value of a list, with the lag that segments need
        lists = {key: settings.pop(key).split(",") for key in list(settings) if "," in settings[key]}
        for key, values in lists.items():
            for value in values:
                load(benchmark, settings | {"rollout.max_lag": 15, key: value})
    load(benchmark, settings)


def load(benchmark, settings):
    load_config(benchmark, [f"{key}={value}" for key, value in settings.items()])
