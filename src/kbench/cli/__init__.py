"""The `kbench` command. A subcommand parses its flags, calls `kbench.api` and prints."""

import faulthandler
import io
import logging
import sys
import traceback
from typing import Any

import click

from kbench import CheckFailed, KbenchError, __version__
from kbench.cli import checking, leaderboard, protocols, running


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), err=True)


class _Commands(click.Group):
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
        except CheckFailed as error:
            from kbench.pages.terminal import say

            say(str(error))
            sys.exit(1)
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
    cls=_Commands,
    commands=[
        *(running.run, running.sweep, running.report),
        *(checking.compare, checking.verify, checking.diff, checking.audit),
        *(protocols.list_, protocols.protocol, protocols.inspect, protocols.export, protocols.cite),
        *(leaderboard.submit, leaderboard.leaderboard),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kbench")
def main() -> None:
    """Benchmarks of memory and in-context recall under frozen protocols.

    Exit status: 0 done or passed, 1 a check failed, 2 it could not be done.
    """
