# Twelve noisy points of a wave to train on, and 36 more to test on.
model:
  solver: analytic
data:
  class_path: lit_linreg.Table
  init_args:
    path: data/wave.csv
    formula: y ~ poly(x, 10, raw=true)
    split: ordered
    test_fraction: 0.75
