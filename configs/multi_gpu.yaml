# A known answer on every GPU of the machine, or on the CPU if it has none.
# `converged` in results.json then says that the devices trained correctly together.
data:
  class_path: Synthetic
  init_args:
    rows: 200001
    inputs: 32
    noise: 1.0
    test_fraction: 0.2
trainer:
  accelerator: auto
  devices: auto
  strategy: ddp
