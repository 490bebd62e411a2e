# The classic lesson's narrow valley, for comparing optimizers. Add, say:
#   --optimizer Adam --optimizer.lr 0.3
data:
  class_path: Synthetic
  init_args:
    batch_size: 11 # every row in each step
model:
  scaling: none
  variance_reduction: false
trainer:
  max_epochs: 200
