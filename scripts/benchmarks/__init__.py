"""The sections of scripts/benchmark.py. Each prints one table of docs/reference/speed.md.

Read measuring.py first: it has the clocks and the checks that every section uses.
"""
