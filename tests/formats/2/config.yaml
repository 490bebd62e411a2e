# Written by lit-linreg. `lit-linreg fit --config` runs it again.
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 64-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 100
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  solver: sgd
  lr: auto
  momentum: 0.0
  scaling: whiten
  variance_reduction: true
  tolerance: 3.0e-06
  bias: true
  ridge: 0.0
  standardize_penalty: auto
  lasso: 0.0
  loss: mse
  quantile: 0.5
data:
  class_path: lit_linreg.Table
  init_args:
    path: table.csv
    target: null
    features: null
    drop: null
    categorical: null
    sample_weight: w
    cluster: null
    missing: drop
    test_fraction: 0.2
    val_fraction: 0.0
    split: group
    seed: 0
    batch_size: auto
    cache_dir: null
    memory_mb: 256.0
    columns: null
    separator: null
    decimal: null
    day_first: null
    encoding: utf-8
    sheet: null
    na_values:
    - '-1'
    skip_rows: null
    escape: null
    formula: log(price) ~ ns(area, 3) + poly(rooms, 2) + district + year(sold)
    where: area > 950
    split_by: street
    folds: 3
    absorb: null
analytic:
  standard_errors: auto
  test: null
  influence: auto
