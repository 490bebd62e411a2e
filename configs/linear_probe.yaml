# A linear probe: ridge from embeddings to one or more targets. Validation rows choose the penalty.
#   lit-linreg fit --config configs/linear_probe.yaml --data.path x.npy --data.target y.npy
data:
  class_path: Table
  init_args:
    path: embeddings.npy
    target: targets.npy
    val_fraction: 0.1
model:
  solver: analytic
  ridge: auto
