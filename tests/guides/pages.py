"""Read the manual's pages: their headings, the files that they show, and their commands."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]+)(\+?)=(.*)")
# The scripts that pass their arguments on, each with the command that gets them.
SCRIPTS = {
    "./run_and_time.sh": "run",
    "scripts/run.sub": "run",
    "scripts/download_dataset.sh": "prepare",
    "scripts/qualify.sh": "doctor",
}


@dataclass
class Command:
    line: str  # as the page has it
    words: list[str]  # with the page's variables expanded
    output: str  # that the page shows

    @property
    def arguments(self):
        """Return what `reasoning-grpo` gets, or None if this is another program."""
        for place, word in enumerate(self.words):
            if word in SCRIPTS:
                return [SCRIPTS[word], *self.words[place + 1 :]]
        if "reasoning-grpo" in self.words and self.words[0] != "docker":  # there it names the image
            return self.words[self.words.index("reasoning-grpo") + 1 :]
        return None

    @property
    def status(self):
        """Return the exit status that the shown output stands for."""
        if self.output.startswith("error:"):
            return 2
        return 1 if re.search(r"^failed ", self.output, re.MULTILINE) else 0


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """Return each heading as GitHub writes it in an address."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def save_files(page, folder):
    """Save each block whose first line names a file, and what `cat` shows."""
    for _, text in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            (folder / named[1]).write_text(text)
    for command in commands(page):
        if command.words[0] == "cat":
            (folder / command.words[1]).write_text(command.output)


def commands(page):
    """Yield the commands of a page's blocks, in order. Assignments are applied, and left out."""
    variables = {}
    for line, output in _lines(page):
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if words[0] == "export":
            continue
        if len(words) == 1 and (assigned := ASSIGNMENT.fullmatch(words[0])):
            name, appends, value = assigned.groups()
            variables[name] = variables[name] + value if appends else value
        else:
            yield Command(line, words, output)


def inline_commands(page):
    """Yield the commands within sentences, except those that give only a name or have a placeholder."""
    for span in code_spans(page):
        if span.startswith(("reasoning-grpo ", "./run_and_time.sh ")):
            command = Command(span, shlex.split(span), "")
            if len(command.arguments) > 1 and not re.search(r"\b(BENCHMARK|RUN/)", span):
                yield command


def _lines(page):
    for language, text in BLOCK.findall(page.read_text()):
        joined = text.replace("\\\n", " ")
        if language == "bash":
            yield from ((line, "") for line in joined.splitlines() if line.strip())
        elif language == "console":
            for entry in re.split(r"^\$ ", joined, flags=re.MULTILINE)[1:]:
                line, _, output = entry.partition("\n")
                yield line, output
