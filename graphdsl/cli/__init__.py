"""The `graphdsl` command. So that `--help` is quick, each command imports NumPy only as it runs."""

import io
import os
import sys
from typing import Any

import click

from graphdsl.cli.check import check
from graphdsl.cli.convert import convert
from graphdsl.cli.doctor import doctor
from graphdsl.cli.info import info
from graphdsl.cli.profile import profile
from graphdsl.cli.run import run
from graphdsl.cli.script import script
from graphdsl.cli.view import view
from graphdsl.display.markup import plain_lines
from graphdsl.errors import GraphDSLError


class _Commands(click.Group):
    """Turns an error into a message and an exit status of 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            error.message = plain_lines(error.message)  # type: ignore[misc]
            raise
        except (BrokenPipeError, click.Abort, click.exceptions.Exit):
            raise  # click leaves quietly for each of these.
        except Exception as error:
            if os.environ.get("GRAPHDSL_TRACEBACK"):
                raise
            raise click.ClickException(plain_lines(_message(error))) from None


def _message(error: Exception) -> str:
    if isinstance(error, GraphDSLError | OSError | MemoryError):
        return str(error) or "there is not enough memory"
    return f"a fault in graphdsl: {error!r}. To see where, set GRAPHDSL_TRACEBACK=1."


@click.group(
    cls=_Commands,
    commands=[info, view, run, profile, check, convert, script, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="graphdsl")
def main() -> None:
    """Inspect, run and convert networks. A MODEL is an ONNX file or a saved .gdsl file."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr is, for a name in any script.
