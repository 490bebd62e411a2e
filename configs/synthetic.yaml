# The classic lesson, as it is taught: y = 2x + 1 on x = 0..10, by plain gradient descent.
# It does not converge in 100 epochs, and the verdict says why.
data:
  class_path: Synthetic
  init_args:
    batch_size: 11 # every row in each step
model:
  lr: 0.01
  scaling: none
  variance_reduction: false
  tolerance: 0
trainer:
  max_epochs: 100
  callbacks:
    - class_path: lit_linreg.callbacks.PrintLoss
