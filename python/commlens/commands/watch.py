"""`commlens watch`, which follows a running job, for alerts and Prometheus."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from commlens.commands.options import OnFindingCommand, StuckAfter, seconds_option
from commlens.errors import InputError, warn
from commlens.views.text import printable

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_SHARE_OF_A_CORE = 0.08  # it may run on the job's host for as long as the job does


def watch(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where the job records.")],
    listen: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve the metrics; on loopback without a host."),
    ] = None,
    textfile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the metrics in this file.")
    ] = None,
    on_finding: OnFindingCommand = None,
    stuck_after: StuckAfter = 10,
    interval: Annotated[float, seconds_option("The time between polls.")] = 0.5,
    once: Annotated[bool, typer.Option("--once", help="Poll once, and exit.")] = False,
) -> None:
    """Alert on a running job's hangs and slowdowns, and export Prometheus metrics."""
    from prometheus_client import CollectorRegistry

    from commlens.commands.on_finding import OnFinding
    from commlens.monitor.monitor import Monitor
    from commlens.readers import progress
    from commlens.views.live import item_json, item_text
    from commlens.views.metrics import LabelledByDirectory, Metrics

    progress.enabled = False
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # a scraper or the user's command may hang up
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    metrics, served, written = Metrics(), CollectorRegistry(), CollectorRegistry()
    served.register(metrics)
    written.register(LabelledByDirectory(metrics, directory))
    if textfile:
        _check_textfile(textfile)
        _write(textfile, written)
    if listen is not None:
        _serve(listen, served)
    monitor, trouble = Monitor(directory, stuck_after, share=_SHARE_OF_A_CORE), None
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError), OnFinding(on_finding) as command:
        while True:
            look, earlier, trouble = None, trouble, None
            try:
                look = monitor.look(thorough=once)
            except InputError as error:
                if once:
                    raise
                trouble = f"waiting for the job: {error}"
            metrics.update(look)
            try:
                if textfile:
                    _write(textfile, written)
            except InputError as error:
                trouble = str(error)
            if trouble and trouble != earlier:
                warn(printable(trouble))
            for item in look.news if look else ():
                assert look is not None
                command.tell(item_json(item))
                print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {item_text(item, look)}", flush=True)
            if once:
                return
            time.sleep(monitor.pause_s(interval))


def _serve(address: str, registry: "CollectorRegistry") -> None:
    from prometheus_client import start_http_server

    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise InputError(f"--listen {address} is not a port, or HOST:PORT")
    try:
        server, _ = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except (OSError, UnicodeError) as error:
        raise InputError(f"can't listen on {address}: {error}") from error
    url = f"http://{host or '127.0.0.1'}:{server.server_port}/metrics"
    print(printable(f"commlens: serving {url}"), file=sys.stderr)


def _check_textfile(path: Path) -> None:
    from commlens.readers.records.file import has_magic

    if path.exists() and (not path.is_file() or has_magic(path)):
        raise InputError(f"{path} is a record or no plain file, and won't be overwritten")


def _write(path: Path, registry: "CollectorRegistry") -> None:
    from prometheus_client import write_to_textfile

    try:
        write_to_textfile(str(path), registry)
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror}") from error
