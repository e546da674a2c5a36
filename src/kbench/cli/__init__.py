"""The `kbench` command. Each module here, but for `flags`, holds one subcommand as `command`."""

import faulthandler
import importlib
import io
import logging
import pkgutil
import sys
import traceback
from typing import Any

import click

from kbench import KbenchError, __version__


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), err=True)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "flags"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        known = cmd_name in self.list_commands(ctx)
        return importlib.import_module(f"{__name__}.{cmd_name}").command if known else None

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe would take only the code page.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        faulthandler.enable(2)  # Or a crash in a model's native code would end the run without a word.
        log, handler = logging.getLogger("kbench"), _Stderr()
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False  # Some libraries put a handler of their own on the root logger.
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KbenchError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("\nStopped. Finished work is kept: run the same command again to resume.", err=True)
            sys.exit(130)
        except Exception:
            # Python's own status, 1, would say that a check ran and failed.
            traceback.print_exc()
            sys.exit(2)
        finally:
            log.removeHandler(handler)
            log.propagate = True


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="kbench")
def main() -> None:
    """Benchmarks of memory and in-context recall under frozen protocols.

    Exit status: 0 done or passed, 1 a check failed, 2 it could not be done.
    """
