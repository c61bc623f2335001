"""The `instep` command. Each subcommand imports its heavy parts late, so `--help` is quick."""

import logging
import os
import sys
import traceback
from typing import Annotated

import typer

from instep import __version__
from instep._cli.batch.run import run
from instep._cli.bench import bench
from instep._cli.check import check
from instep._cli.client.admin import drain, load_weights, scale
from instep._cli.client.chat import chat
from instep._cli.client.status import status
from instep._cli.client.top import top
from instep._cli.command import InstepCommand
from instep._cli.plan import plan
from instep._cli.server.node import node
from instep._cli.server.serve import serve
from instep._cli.terminal import print_error
from instep._cli.train import train_drafter
from instep_core.errors import InstepError
from instep_core.runtime.json_output import json_line

USAGE_ERROR = 2
# The subcommands that write a log, each with the name of its process in that log.
_PROCESSES = {"serve": "supervisor", "node": "node"}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_COMMANDS = (
    *(serve, plan, run, chat, status, drain, scale, load_weights),
    *(node, top, check, bench, train_drafter),
)
for _command in _COMMANDS:
    app.command(cls=InstepCommand)(_command)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Serve a language model. The same request and seed always give the same bits."""
    if version:
        print(f"instep {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main() -> None:
    _forget_service_links()
    try:
        sys.exit(app(prog_name="instep", standalone_mode=False))
    except typer.TyperException as error:
        _report(error.format_message() + _variable_note(error))
        sys.exit(USAGE_ERROR)
    except InstepError as error:
        _report(str(error))
        sys.exit(1)
    except Exception:
        if not _logs_json():
            raise
        _report(traceback.format_exc())
        sys.exit(1)


def _report(error: str) -> None:
    if _logs_json():
        sys.stderr.write(json_line(_PROCESSES[sys.argv[1]], "instep", logging.ERROR, error))
    else:
        print_error(error)


def _logs_json() -> bool:
    """Whether --log-format is json. Parses leniently, since the error may be a bad flag."""
    if len(sys.argv) < 2 or (name := sys.argv[1]) not in _PROCESSES:
        return False
    command = typer.main.get_group(app).commands[name]
    context = command.make_context(
        name, sys.argv[2:], resilient_parsing=True, ignore_unknown_options=True
    )
    return context.params.get("log_format") == "json"


def _variable_note(error: typer.TyperException) -> str:
    """Names the variable, since a bad value may have come from it and not from a flag."""
    name = error.param.envvar if isinstance(error, typer.BadParameter) and error.param else None
    if isinstance(name, str) and name in os.environ:
        return f" ({name} is {os.environ[name]!r})"
    return ""


def _forget_service_links() -> None:
    """Kubernetes sets INSTEP_HTTP_PORT=tcp://10.0.0.1:80 for a service named `instep-http`."""
    for name, value in list(os.environ.items()):
        if name.startswith("INSTEP_") and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]
