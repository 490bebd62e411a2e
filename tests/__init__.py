"""The tests. Their folders mirror the package, and they check numbers against independent code.

Read fixtures.py for the fixtures that run commands, and support.py for the shared functions. Two
things keep the suite quick: warm_python/ starts processes without repeating the slow imports, and
shortcuts.py removes repeated work from each command.
"""
