"""Imports the slow modules once, and then forks a process for each request from `client.py`.

Each request takes two forks. The worker runs the requested program. Its parent, the supervisor,
passes the client's signals to the worker and the worker's exit status to the client.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

PRELOADED = (
    "lit_linreg.cli.commands",
    "jsonargparse",
    "docstring_parser",
    "torch.distributed.launcher",
    "torch.utils.tensorboard",
    "tests.figures",
)


def main(address, stand_in):
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each fork's garbage collector would touch, and so copy, every page.
    gc.enable()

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
    run(request["arguments"])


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
    import numpy as np
    import torch
    from lightning.fabric.utilities import rank_zero

    from tests import figures

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    torch.seed()
    np.random.seed()
    if figures.SKIP_VARIABLE in environment:
        figures.skip_drawing(setattr)


def run(arguments):
    """Run `-m MODULE ...` or `SCRIPT ...` as the interpreter would."""
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path[0] = str(Path.cwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
