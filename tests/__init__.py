"""The tests. Their folders mirror the package, and they check numbers against independent code.

Read conftest.py for the fixtures that run commands, and support.py for the shared functions. Two
measures keep the suite quick: warm_python/ starts processes without repeating the slow imports, and
figures.py leaves out the figures where no test needs them.
"""
