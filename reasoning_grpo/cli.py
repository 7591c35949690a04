"""Declare the commands and their exit statuses. Heavy imports wait inside the commands, so --help is instant."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from reasoning_grpo import __version__
from reasoning_grpo.config import Config, load_config
from reasoning_grpo.config.definitions import shipped
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.config.rules import MAX_SUBMITTED_RUNS
from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.errors import BadInput, BenchmarkError, Interrupted, RunFailed, disk_advice
from reasoning_grpo.files import user_path
from reasoning_grpo.launch.nodes import job_exit_status, launcher_settings, this_node

STARTS_JOBS = ("run", "evaluate", "calibrate", "bench", "tune", "replay", "review", "doctor")
READS_SUBMISSIONS = ("review", "package", "audit", "replay", "score", "report")
STORED_BESIDE_A_CONFIG = ("result.txt", "metrics.jsonl", "versions.json")
COMMANDS_BY_USER = {
    "Run": ("run", "prepare", "verify-data", "evaluate", "grade", "export", "report"),
    "Tune": ("plan", "doctor", "bench", "tune"),
    "Submit": ("package", "score", "calibrate", "rcp"),
    "Review": ("review", "check", "audit", "replay"),
}
NETWORK_GB, TFLOPS, MEMORY_GB, NVLINK_GB = 45, 450, 2500, 350  # the rates that `plan` assumes
SEEDS, OTHER_SEEDS = 20, 10  # of a calibration
BENCHMARKS = ", ".join(shipped("benchmarks"))


class CommandsByUser(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands in sections, and wrap their descriptions where Typer would truncate them."""
        width = max(map(len, self.commands))
        for user, names in COMMANDS_BY_USER.items():
            with formatter.section(user):
                formatter.write_dl([(name.ljust(width), self.commands[name].help) for name in names])


app = typer.Typer(
    cls=CommandsByUser,
    help=f"Measure the time to teach a language model to reason with GRPO.\n\nBenchmarks: {BENCHMARKS}.",
    epilog="Exit status: 0 target reached or check passed; 1 target missed or check failed; 2 bad input; 3 run failed.",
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
        help=f"A YAML file or a benchmark ({BENCHMARKS}; default: tiny), then changes to its config.",
        show_default=False,
    ),
]
Paths = Annotated[list[Path], typer.Argument(help="Logs, run folders, folders of them, or submissions.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Use random weights, so that nothing is downloaded.")
]
CustomReward = Annotated[str | None, typer.Option(help="Run this custom reward function (module:function) too.")]
CustomEnvironment = Annotated[str | None, typer.Option(help="Run this custom environment (module:Class) too.")]
ReplaySystem = Annotated[
    list[str] | None, typer.Argument(metavar="[system.KEY=VALUE]...", help="The system to replay on.")
]
ReplaySteps = Annotated[int | None, typer.Option(min=1, help="Stop a replay after this step.")]
BenchResult = Annotated[
    Path | None, typer.Option("--bench", help="A folder of `bench`, whose measured step time gives the device-hours.")
]
RcpFile = Annotated[Path | None, typer.Option("--rcp", help="An RCP file to use in place of the shipped one.")]


def _split(arguments: list[str] | None) -> tuple[str, list[str]]:
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return arguments[0], arguments[1:]
    return "tiny", arguments or []


def _job_config(benchmark: str, overrides: list[str]) -> Config:
    return load_config(benchmark, [*overrides, *launcher_settings(overrides)])


def _config(benchmark: str, overrides: list[str]) -> Config:
    """Load a config to train with. A stored config may be anyone's, so it alone imports no trainer or objective."""
    config, path = _job_config(benchmark, overrides), user_path(benchmark)
    is_stored = path.name == "config.yaml" and any(path.with_name(file).exists() for file in STORED_BESIDE_A_CONFIG)
    is_custom = {"system.trainer": config.system.has_custom_trainer, "loss.objective": config.loss.has_custom_objective}
    for key in is_custom:
        if is_stored and is_custom[key] and key not in read_changes(overrides):
            name = config.value(key)
            raise BadInput(
                f"{path} was stored by a run, and names the {key.partition('.')[2]} {name}, which is code to run.",
                f"If you trust it, add {key}={name}. Otherwise add {key}={KEYS[key].field.default}.",
                key=key,
            )
    return config


def _any_config(arguments: list[str] | None, load: Callable[[str, list[str]], Config] = load_config) -> Config:
    """Load a config in which any key may change, for commands that make no submission."""
    benchmark, overrides = _split(arguments)
    division = [] if any(override.startswith("division=") for override in overrides) else ["division=open"]
    return load(benchmark, [*overrides, *division])


def _as_override(environment: str | None) -> list[str]:
    return [f"environment.name={environment}"] if environment else []


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Unwind on a signal that would end the process at once, so that no temporary file stays behind."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]

    def stop(received: int, _: Any) -> None:
        for number in numbers:  # a second one must not stop the removal
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt(signal.Signals(received).name)  # which no library's `except Exception` swallows

    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise Interrupted(f"Stopped by {str(interrupt) or 'SIGINT'}.") from None
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _key_list() -> str:
    width = max(map(len, KEYS))
    lines = [f"{name:{width}}  {key.kind:7}  {key.field.description}" for name, key in KEYS.items()]
    # \b keeps a paragraph from being wrapped.
    return "Keys (fixed ones need division=open; system=NAME or FILE applies a system file):\n\n\b\n" + "\n".join(lines)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"reasoning-grpo {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")]


@app.callback()
def _any_command(context: typer.Context, version: Version = False) -> None:
    if context.invoked_subcommand in STARTS_JOBS:
        from reasoning_grpo.output.console import outlive_the_terminal

        outlive_the_terminal()
    is_on_the_path = Path.cwd() in (Path(folder).absolute() for folder in sys.path)
    if context.invoked_subcommand in READS_SUBMISSIONS and not is_on_the_path:
        os.environ["PYTHONSAFEPATH"] = "1"  # the working folder may be a submission, from which nothing is imported


@app.command(epilog=_key_list())
def run(
    arguments: Arguments = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_SUBMITTED_RUNS, help="Make a submission of this many runs. It needs 3 or more."),
    ] = None,
    scored: Annotated[
        int | None, typer.Option(min=3, help="With --runs: score only this many consecutive runs, the median window.")
    ] = None,
    repeat: Annotated[
        Path | None, typer.Option(help="Make a submission with the runs and seeds of the one that this log is from.")
    ] = None,
    version: Version = False,
) -> None:
    """Train to the target and check the log. With --runs, make a submission."""
    benchmark, overrides = _split(arguments)
    config = _config(benchmark, overrides)
    if scored and not runs:
        raise BadInput("--scored chooses among the runs of a submission. Add --runs.")
    if repeat and runs:
        raise BadInput("--repeat makes as many runs as the earlier submission has. Leave out --runs.")
    name, node = Path(benchmark).name, this_node(config)
    from reasoning_grpo.commands import run

    if repeat:
        raise typer.Exit(run.repeat(config, name, node, repeat))
    raise typer.Exit(run.submit(config, name, node, runs, scored) if runs else run.run(config, name, node))


@app.command()
def prepare(
    arguments: Arguments = None,
    model_only: Annotated[bool, typer.Option("--model-only", help="Download the model and stop.")] = False,
) -> None:
    """Download the model and prepare the problems, so that a run needs no network."""
    config = load_config(*_split(arguments))
    from reasoning_grpo.commands import prepare

    raise typer.Exit(prepare.prepare(config, model_only))


@app.command()
def verify_data(arguments: Arguments = None) -> None:
    """Check the prepared problems against their hashes."""
    config = load_config(*_split(arguments))
    from reasoning_grpo.commands import prepare

    raise typer.Exit(prepare.verify(config))


@app.command()
def evaluate(
    arguments: Arguments = None,
    samples: Annotated[
        int | None, typer.Option(help="Sample this many completions per problem, for pass@k and avg@k.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model (model.name=...) on a benchmark's evaluation set."""
    config = _any_config(
        [*(arguments or []), *([] if samples is None else [f"evaluate.samples={samples}"])], _job_config
    )
    from reasoning_grpo.commands import evaluate

    raise typer.Exit(evaluate.evaluate(config, this_node(config), as_json))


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
def plan(
    arguments: Arguments = None,
    network_gb: Annotated[
        float, typer.Option(min=0.001, max=1e9, help="GB/s from a device to other nodes.")
    ] = NETWORK_GB,
    tflops: Annotated[float, typer.Option(min=0.001, max=1e9, help="TFLOP/s that a device reaches.")] = TFLOPS,
    memory_gb: Annotated[float, typer.Option(min=0.001, max=1e9, help="GB/s of a device's memory.")] = MEMORY_GB,
    as_json: AsJson = False,
    nvlink_gb: Annotated[
        float, typer.Option(min=0.001, max=1e9, help="GB/s from a device within its node.")
    ] = NVLINK_GB,
    bench: BenchResult = None,
) -> None:
    """Estimate the layout, memory, times and device-hours of a benchmark. Status 1 if it does not fit."""
    config = _any_config(arguments)
    from reasoning_grpo.commands import plan
    from reasoning_grpo.tools.plan.calibration import Study

    rates = plan.Rates(network_gb, tflops, memory_gb, nvlink_gb)
    raise typer.Exit(plan.plan(config, as_json, rates, Study(SEEDS, OTHER_SEEDS, [], None), bench))


@app.command()
def doctor(
    arguments: Arguments = None,
    seconds: Annotated[float, typer.Option(min=1, max=86_400, help="Time limit of each check.")] = 300,
    as_json: AsJson = False,
) -> None:
    """Say whether a benchmark will run on this system, with no download. Status 1 if not."""
    config = _any_config(arguments, _config)
    from reasoning_grpo.commands import doctor

    raise typer.Exit(doctor.doctor(config, this_node(config), seconds, as_json))


@app.command()
def bench(
    arguments: Arguments = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps, after one warm-up step.")] = 5,
    random_weights: RandomWeights = False,
    as_json: AsJson = False,
) -> None:
    """Measure throughput on a fixed workload, which the bench.* keys set. It gives no time to target."""
    config = _any_config(arguments, _config)
    from reasoning_grpo.commands import bench

    raise typer.Exit(bench.bench(config, steps, random_weights, this_node(config), as_json))


@app.command()
def tune(
    arguments: Arguments = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps per trial, after one warm-up step.")] = 3,
    minutes: Annotated[float, typer.Option(min=0, max=100_000, help="Time budget for the trials.")] = 30,
    output: Annotated[Path, typer.Option("--output", "-o", help="The system file to write.")] = Path("tuned.yaml"),
    random_weights: RandomWeights = False,
) -> None:
    """Find fast system keys, segments and lag. To choose what is tried, give lists: rollout.segments=1,4."""
    from reasoning_grpo.tools.bench.choices import split_choices

    benchmark, overrides = _split(arguments)
    settings, choices = split_choices(overrides)
    config = _config(benchmark, settings)
    from reasoning_grpo.commands import tune

    raise typer.Exit(tune.tune(config, choices, steps, minutes, output, random_weights))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or one of its checkpoints.")],
    destination: Annotated[Path, typer.Argument(help="A new folder.")],
    dtype: Annotated[Literal["float32", "bfloat16"], typer.Option(help="Precision of the files.")] = "float32",
) -> None:
    """Write a run's newest checkpoint as a Hugging Face model."""
    from reasoning_grpo.commands import export

    raise typer.Exit(export.export(run, destination, dtype))


@app.command()
def review(
    packages: Annotated[
        list[str],
        typer.Argument(
            metavar="PACKAGE... [system.KEY=VALUE]...",
            help="Archives, submissions or a run's folder, and then the system to replay on.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write results.csv and a static site into this folder.")
    ] = None,
    replay: Annotated[bool, typer.Option("--replay", help="Also train each run again on its records.")] = False,
    steps: ReplaySteps = None,
    weights: Annotated[
        Path | None, typer.Option(help="A folder with the runs' passing weights, if they came apart from the package.")
    ] = None,
    reward: CustomReward = None,
    environment: CustomEnvironment = None,
    rcp: RcpFile = None,
    as_json: AsJson = False,
) -> None:
    """Check, audit and score packages, and give each result a verdict. Status 1 if a test fails."""
    from reasoning_grpo.commands import review

    arguments = [*packages, *_as_override(environment)]
    with _cleaning_up_on_signals():
        raise typer.Exit(review.review(arguments, output, replay, steps, weights, reward, rcp, as_json))


@app.command()
def package(
    submission: Annotated[Path, typer.Argument(help="The output_dir of `run --runs`.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: its name with .tar.gz.")] = None,
    weights: Annotated[bool, typer.Option("--weights", help="Include each run's passing weights.")] = False,
    no_secret: Annotated[
        list[str] | None, typer.Option(metavar="FILE:LINE", help="Ship a line that looks like a secret. Repeatable.")
    ] = None,
) -> None:
    """Review a submission, and write the archive to hand in. Status 1 if the review fails."""
    from reasoning_grpo.commands import review

    with _cleaning_up_on_signals():
        raise typer.Exit(review.package(submission, output, weights, no_secret or []))


@app.command()
def check(paths: Paths, as_json: AsJson = False) -> None:
    """Check logs with mlperf-logging's checkers and this benchmark's rules."""
    from reasoning_grpo.commands import review

    raise typer.Exit(review.check(paths, as_json))


@app.command()
def audit(
    paths: Paths,
    reward: CustomReward = None,
    environment: CustomEnvironment = None,
    as_json: AsJson = False,
) -> None:
    """Grade runs again from their records, and compare the result with their logs."""
    from reasoning_grpo.commands import review

    raise typer.Exit(review.audit(paths, as_json, reward, environment))


@app.command()
def replay(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a submission's result_N.txt.")],
    overrides: ReplaySystem = None,
    steps: ReplaySteps = None,
    from_checkpoint: Annotated[
        int | None,
        typer.Option(min=1, metavar="STEP", help="Start from the checkpoint that the run kept of this step."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Of the evaluations, confirm only the last.")] = False,
    reward: CustomReward = None,
    environment: CustomEnvironment = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Repeat an earlier replay's choice of what to generate again.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a run again on its records, to confirm that it happened. Status 1 if a step is false."""
    from reasoning_grpo.commands import replay

    system = [*(overrides or []), *launcher_settings(overrides or []), *_as_override(environment)]
    options = replay.ReplayOptions(system, steps, from_checkpoint, quick, reward, seed)
    raise typer.Exit(replay.replay(run, options, as_json))


@app.command()
def score(
    paths: Paths,
    rcp: RcpFile = None,
    csv: Annotated[Path | None, typer.Option(help="Write the ranked table to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Audit submissions, give their times to target, and rank them. Status 1 if one has no score."""
    from reasoning_grpo.commands import score

    raise typer.Exit(score.score(paths, rcp, as_json, csv))


@app.command()
def rcp(
    paths: Paths,
    output: Annotated[Path, typer.Option("--output", "-o", help="The curves go beside it, as .html.")] = Path(
        "rcp.json"
    ),
    target: Annotated[
        float | None, typer.Option(help="Count samples to this accuracy, not to the runs' target.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Build reference convergence points from finished runs, and plot their curves."""
    from reasoning_grpo.commands import calibrate

    raise typer.Exit(calibrate.rcp(paths, output, target, as_json))


@app.command()
def calibrate(
    arguments: Arguments = None,
    seeds: Annotated[int, typer.Option(min=3, max=300, help="Runs at the benchmark's batch size.")] = SEEDS,
    other_seeds: Annotated[int, typer.Option(min=3, max=300, help="Runs at each other batch size.")] = OTHER_SEEDS,
    prompts: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Another prompts_per_step. Repeatable. Default: half and twice the benchmark's."),
    ] = None,
    target: Annotated[float | None, typer.Option(help="Use this target, in place of a proposed one.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs and their cost, and make none.")] = False,
    bench: BenchResult = None,
) -> None:
    """Make a benchmark's reference runs, propose its target, and write its RCP file and its pinned YAML file."""
    benchmark, overrides = _split(arguments)
    config = _config(benchmark, overrides)
    if bench and not dry_run:
        raise BadInput("--bench prices a calibration.", "Add --dry-run.")
    from reasoning_grpo.commands import calibrate
    from reasoning_grpo.tools.plan.calibration import Study

    if target is None and any(override.startswith("eval.target=") for override in overrides):
        target = config.eval.target
    study = Study(seeds, other_seeds, prompts or [], target)
    if dry_run:
        from reasoning_grpo.tools.plan.step_time import Rates

        raise typer.Exit(calibrate.dry_run(config, study, Rates(NETWORK_GB, TFLOPS, MEMORY_GB, NVLINK_GB), bench))
    name, node = Path(benchmark).name, this_node(config, copies_may_share=True)
    raise typer.Exit(calibrate.calibrate(config, name, node, study))


@app.command()
def report(
    paths: Paths,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: report.html, in the run's folder or here.")
    ] = None,
    rcp: RcpFile = None,
    as_json: AsJson = False,
    price: Annotated[
        list[float] | None, typer.Option(help="Price per device-hour: one for all results of `bench`, or one each.")
    ] = None,
) -> None:
    """Write one HTML page about a run, or one that compares several runs or several results of `bench`."""
    from reasoning_grpo.commands import report

    raise typer.Exit(report.report(paths, output, rcp, price or [], as_json))


def _use_utf8() -> None:
    """Read and write UTF-8 in any locale, in child processes too. For file names, Python decides that as it starts."""
    if sys.getfilesystemencoding() != "utf-8" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    os.environ["PYTHONIOENCODING"] = "utf-8:backslashreplace"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def main() -> None:
    _use_utf8()
    # Most objects come from imports and stay alive, so frequent garbage collection, or one at exit, only wastes time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    error: BenchmarkError | None = None
    try:
        app(prog_name="reasoning-grpo")
    except SystemExit as ending:  # how typer ends every command
        status = int(ending.code or 0)
    except BenchmarkError as raised:
        print(f"error: {raised}", file=sys.stderr)
        error = raised
    except MemoryError:
        error = RunFailed("Memory ran out.", "Use a larger machine, or raise this process's limit.")
        print(f"error: {error}", file=sys.stderr)
    except Exception as raised:
        if advice := disk_advice(raised):
            print(f"error: {raised}. {advice}", file=sys.stderr)
        else:
            traceback.print_exc()
        # Python's own status of 1 would read as "target missed".
        error = BadInput(str(raised)) if isinstance(raised, PermissionError) else RunFailed(str(raised))
    sys.exit(job_exit_status(error.exit_status if error else status, error))
