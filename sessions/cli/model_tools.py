"""The tools' command lines. What they need is imported only when one runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from sessions.cli.options import CONTEXT, given_flags, with_settings
from sessions.config.settings import ModelSettings, Settings
from sessions.errors import StartError

_BATCH = 16


def _path(typed: str) -> Path:
    return Path(os.path.expanduser(typed))  # noqa: PTH111  # Path's own raises on an unknown user.


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        extra = "evalplus" if str(error.name).startswith("evalplus") else "transformers"
        problem = f"This needs the package {error.name}. Install chat-sessions[{extra}]."
        raise click.ClickException(problem) from None
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise click.ClickException(f"{error.strerror or error}{place}.") from None
    except StartError as error:
        raise click.ClickException(str(error)) from None


@click.command(context_settings=CONTEXT)
@click.option("-m", "--model", type=_path, required=True, metavar="DIR", help="The folder.")
@click.option("-d", "--delete", is_flag=True, help="Delete the originals once all have passed.")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "keep"], case_sensitive=False),
    default="float16",
    show_default=True,
    help="What floating-point tensors become.",
)
def to_safetensors(model: Path, delete: bool, dtype: str) -> None:
    """Convert a folder's pytorch_model.bin, its shards, or adapter_model.bin."""
    with _explaining():
        from sessions.model_tools.to_safetensors import convert

        for line in convert(model, dtype, delete=delete):
            click.echo(line)


@click.command(context_settings=CONTEXT)
@click.option("-m", "--model", required=True, help="The base: a hub id or a folder.")
@click.option("-l", "--lora", type=_path, required=True, metavar="DIR", help="A PEFT folder.")
@click.option("-o", "--output", type=_path, default="./out", show_default=True, metavar="DIR")
@click.option(
    "-r",
    "--remote",
    type=bool,
    default=False,
    is_flag=False,  # Existing scripts write `-r True`.
    flag_value=True,
    metavar="[BOOL]",
    help="Run the code that the model brings.",
)
@click.option("--force", is_flag=True, help="Merge although the adapter names another base.")
def merge_lora(model: str, lora: Path, output: Path, remote: bool, force: bool) -> None:
    """Write a model with an adapter merged into its weights."""
    with _explaining():
        from sessions.model_tools.merge_lora import merge

        base = ModelSettings(model=model, remote=remote)
        merge(base, lora, output, force=force)
    click.echo(f"Wrote {output}. Serve it with: sessions serve -m {output}")


def humaneval(
    settings: Settings,
    samples: int,
    plus: bool,
    output: Path,
    problems: Path | None,
    limit: int | None,
    score: bool,
    **sampling: Any,
) -> None:
    """Write completions for HumanEval's problems, going on from what the output has.

    It runs 16 at once unless --slots is given.
    """
    with _explaining():
        from sessions.model_tools import humaneval, humaneval_files, humaneval_scoring
        from sessions.sampling_params import SamplingFields

        given = SamplingFields.parse(sampling, settings).given()
        every = humaneval_files.read_problems(problems, plus=plus)
        if score:
            humaneval_scoring.check(every, plus=plus)
        settings = replace(settings, slots=settings.slots if "slots" in given_flags() else _BATCH)
        click.echo(humaneval.run(settings, every, output, given, samples, limit))
        if score:
            humaneval_scoring.score(every, output, plus=plus)


def _number(default: float, *flags: str) -> click.Option:
    metavar = "N" if isinstance(default, int) else "X"
    return click.Option(flags, default=default, show_default=True, metavar=metavar)


_COUNT = click.IntRange(min=1)
_HUMANEVAL = with_settings(
    humaneval,
    click.Option(
        ["-n", "--samples"], type=_COUNT, default=1, help="For each problem. [default: 1]"
    ),
    click.Option(["-p", "--plus"], is_flag=True, help="HumanEval+, through evalplus."),
    click.Option(
        ["-o", "--output"], type=_path, default="samples.jsonl", show_default=True, metavar="FILE"
    ),
    click.Option(
        ["--problems"], type=_path, metavar="FILE", help="JSON Lines, or the same as .gz."
    ),
    click.Option(["--limit"], type=_COUNT, help="Only the first problems."),
    click.Option(["--score"], is_flag=True, help="Run the model's code, and print pass@k."),
    _number(0.1, "-t", "--temperature"),
    _number(384, "--max-new-tokens"),
    _number(40, "--top-k"),
    _number(0.75, "--top-p"),
    _number(1.0, "--repetition-penalty"),
    only={setting.name for setting in fields(ModelSettings)},
)

COMMANDS = [to_safetensors, merge_lora, _HUMANEVAL]
