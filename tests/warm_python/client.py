"""The stand-in for `python`: `client.py SOCKET ARGUMENTS...` runs the arguments in a fork.

It imports only the standard library, so that it starts at once.
"""

import json
import os
import signal
import socket
import sys


def main(address, *arguments):
    if arguments[0] == "-u":  # torchrun adds this flag, which only turns off buffering.
        arguments = arguments[1:]
    if arguments[0].startswith("-") and arguments[0] != "-m":
        # Flags such as -c and -X are left to the real interpreter.
        os.execv(sys.executable, [sys.executable, *arguments])

    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\0"], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: server.sendall(b"%d\n" % number))
        status = int(server.recv(16))

    if status < 0:  # A signal has killed the fork, so this process dies by the same signal.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
