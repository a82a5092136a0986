"""The `headway` command, with its subcommands `serve`, `run-batch` and `bench`.

Start at `serve.py`. Heavy modules are imported inside functions, so that --help is quick.
"""

import typer

from headway.bench.command import bench
from headway.cli.command import ConfiguredCommand
from headway.cli.run_batch import run_batch
from headway.cli.serve import serve

# Plain help, because rich's table cuts long flags short.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def main() -> None:
    """An OpenAI-compatible LLM server in which urgent requests preempt bulk work."""


app.command(cls=ConfiguredCommand)(serve)
app.command(cls=ConfiguredCommand)(run_batch)
app.command()(bench)
