# nn.Linear(2, 3): two inputs, three outputs, and so a weight of 3 rows by 2 columns.
data:
  class_path: Synthetic
  init_args:
    rows: 200
    weight: [[1, 2], [3, 4], [5, 6]]
    bias: [0.5, -1, 2]
    noise: 0.01
trainer:
  callbacks:
    - class_path: lit_linreg.callbacks.PrintLayer
