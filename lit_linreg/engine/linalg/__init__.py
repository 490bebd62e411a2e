"""The mathematics: tensors in, frozen records out. No Lightning, pandas or files.

Shapes in comments use n rows, p terms, k targets and r terms that are not aliased.
Passes over rows run on the rows' device; the small results are float64 on the CPU.
"""
