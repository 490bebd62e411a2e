"""Imports the slow modules once, and then forks a process for each request from `client.py`.

Each request takes two forks. The worker runs the requested program. Its parent, the supervisor,
passes the client's signals to the worker and the worker's exit status to the client.
"""

import atexit
import gc
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed.launcher
import torch.utils.tensorboard
from lightning.fabric.utilities import rank_zero

import lit_linreg.cli
from tests import shortcuts


def main(address, stand_in):
    """Serve at the socket `address`. Everything after `accept_in_fork` happens in a fork."""
    warm_up()
    client = accept_in_fork(address)
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    messages = client.makefile()
    request = json.loads(messages.readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    worker = os.fork()
    if worker:
        supervise(worker, client, messages)
    messages.close()
    client.close()
    sys.executable = stand_in
    adopt(request["environment"], request["folder"])
    exit_quickly(run(request["arguments"]))


def warm_up():
    """Import what a fit needs and build its parser, without starting a fit or any thread."""
    shortcuts.reuse_parsers()
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        lit_linreg.cli.main(["fit", "--print_config"])
    gc.freeze()  # Otherwise each fork's garbage collector would touch, and so copy, every page.


def accept_in_fork(address):
    """Fork for each client, and return the client's connection in that fork.

    The server itself never returns. It exits when its input closes, which is when pytest ends.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            client, _ = listener.accept()
            if os.fork() == 0:
                return client
            client.close()
    with suppress(ChildProcessError):  # Reap the supervisors, so that `time` counts their CPU time.
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    os._exit(0)


def supervise(worker, client, messages):
    """Relay signals until the worker ends, send its status to the client, and exit."""

    def relay_signals():
        with suppress(OSError):
            for number in messages:
                os.kill(worker, int(number))
            os.kill(worker, signal.SIGKILL)  # The connection has closed: the client was killed.

    threading.Thread(target=relay_signals, daemon=True).start()
    _, status = os.waitpid(worker, 0)
    with suppress(OSError):
        client.sendall(b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def adopt(environment, folder):
    """Take over the client's environment, and redo what the imports did at start-up."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    torch.seed()
    np.random.seed()
    if shortcuts.SKIP_FIGURES_VARIABLE in environment:
        shortcuts.skip_figures(setattr)


def run(arguments):
    """Run `-m MODULE ...` or `SCRIPT ...` as the interpreter would, and return the exit status."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path[0] = str(Path.cwd())
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise  # The interpreter prints this message, as it does any other exception.
        return stop.code or 0
    return 0


def exit_quickly(status):
    """Exit as the interpreter would, but without freeing every module, which takes 0.4 s."""
    threading._shutdown()  # This waits for the threads that are not daemons.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
