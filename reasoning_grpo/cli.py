"""Commands and exit statuses. Heavy imports wait inside the commands, so that --help is instant."""

import sys
import traceback
from pathlib import Path
from typing import Annotated, Literal

import typer

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput, BenchmarkError, RunFailed

app = typer.Typer(
    help="Measure the time to teach a language model to reason with GRPO.\n\n"
    "Exit status: 0 target reached or check passed; 1 target missed or check failed; 2 bad input; 3 crash.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[BENCHMARK] [KEY=VALUE]...",
        help="A benchmark's name or YAML file (default: tiny), then changes to its config.",
        show_default=False,
    ),
]


def _split(arguments: list[str] | None) -> tuple[str, list[str]]:
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return arguments[0], arguments[1:]
    return "tiny", arguments or []


def _key_list() -> str:
    width = max(map(len, KEYS))
    lines = [f"{name:{width}}  {key.kind:7}  {key.field.description}" for name, key in KEYS.items()]
    # \b keeps a paragraph from being wrapped.
    return "Keys (fixed ones need division=open; system=NAME or FILE applies a system file):\n\n\b\n" + "\n".join(lines)


@app.command(epilog=_key_list())
def run(arguments: Arguments = None) -> None:
    """Train to the target, and check the log."""
    benchmark, overrides = _split(arguments)
    config = load_config(benchmark, overrides)
    from reasoning_grpo.commands import run
    from reasoning_grpo.distributed.nodes import this_node

    raise typer.Exit(run.run(config, Path(benchmark).name, this_node(config.system)))


@app.command()
def prepare(
    arguments: Arguments = None,
    model_only: Annotated[bool, typer.Option("--model-only", help="Download the model and stop.")] = False,
) -> None:
    """Download the model and prepare the problems, so that a run needs no network."""
    config = load_config(*_split(arguments))
    from reasoning_grpo.commands import data

    raise typer.Exit(data.prepare(config, model_only))


@app.command()
def verify_data(arguments: Arguments = None) -> None:
    """Check the prepared problems against their hashes."""
    config = load_config(*_split(arguments))
    from reasoning_grpo.commands import data

    raise typer.Exit(data.verify(config))


@app.command()
def evaluate(
    arguments: Arguments = None, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Score a model (model.name=...) on a benchmark's evaluation set."""
    benchmark, overrides = _split(arguments)
    # Scoring is no submission, so any key may change.
    division = [] if any(override.startswith("division=") for override in overrides) else ["division=open"]
    config = load_config(benchmark, [*overrides, *division])
    from reasoning_grpo.commands import evaluate

    raise typer.Exit(evaluate.evaluate(config, as_json))


@app.command()
def grade(
    file: Annotated[str, typer.Argument(help="JSON Lines, JSON, CSV or Parquet rows with answer and completion.")],
    extract: Annotated[
        Literal["boxed", "last_number"] | None,
        typer.Option(help="Where the answer is. Default: the row's extract column, or else boxed."),
    ] = None,
) -> None:
    """Grade completions, and print {"correct": ...} for each row in order."""
    from reasoning_grpo.commands import grade

    raise typer.Exit(grade.grade(file, extract))


@app.command()
def check(paths: Annotated[list[Path], typer.Argument(help="Run folders or result.txt files.")]) -> None:
    """Check logs with mlperf-logging's checker and this benchmark's rules."""
    from reasoning_grpo.compliance.check import check_log
    from reasoning_grpo.compliance.log import read_log

    results = [check_log(read_log(path)) for path in paths]
    for result in results:
        print(f"{result.path}\n{result.describe()}")
    raise typer.Exit(0 if all(result.passed for result in results) else 1)


def main() -> None:
    try:
        app(prog_name="reasoning-grpo")
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the disk's space.", file=sys.stderr)
        sys.exit(BadInput.exit_status if isinstance(error, PermissionError) else RunFailed.exit_status)
    except Exception:
        traceback.print_exc()
        sys.exit(RunFailed.exit_status)  # Python's own 1 would read as "target missed"
