"""A stand-in for the `python` program that starts with torch and Lightning already imported.

A new Python process spends about four seconds on those imports, and the tests start over a
hundred processes. So `server.py` imports them once and forks itself for each new process. The
stand-in is `client.py`, which passes its arguments, environment, folder, streams and signals to
the fork, and exits with the fork's status. In the fork, `sys.executable` is the stand-in again,
so Lightning's launcher and torchrun start their ranks in the same way, with no change to them.

A fork differs from a new interpreter in these ways: its modules are already imported and are not
freed at exit, it shares the server's hash seed, and its parent is not the process that started it.
A test that depends on any of these passes `fresh=True` to `tests.support.start`. Lightning's
launcher, a rank of torchrun, spawning and the installed command each have one such test.
"""

import atexit
import functools
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

HERE = Path(__file__).parent
# The server gets the environment from before any test has changed it.
SERVER_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


@functools.cache
def executable():
    """Return the path of the stand-in, and start its server on the first call.

    Forking is only safe on Linux, so on other systems this returns the real interpreter.
    """
    if sys.platform != "linux":
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="warm-python-"))
    atexit.register(shutil.rmtree, folder)
    address = str(folder / "socket")
    stand_in = folder / "python"
    client = shlex.join([sys.executable, "-I", "-S", str(HERE / "client.py"), address])
    stand_in.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    stand_in.chmod(0o700)

    server = Popen(
        [sys.executable, "-m", "tests.warm_python.server", address, stand_in],
        cwd=HERE.parents[1],
        env=SERVER_ENVIRONMENT,
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
        text=True,
    )
    atexit.register(server.communicate)  # This closes the server's input, which ends it.
    output = ""
    for line in server.stdout:
        if line == "ready\n":
            return str(stand_in)
        output += line
    raise RuntimeError(f"The server of warm Python processes did not start:\n{output}")
