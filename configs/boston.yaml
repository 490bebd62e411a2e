# Boston housing with the defaults: the first 404 rows train, and the last 102 test.
# data/README.md says where the data comes from, and why you may want `drop: B`.
data:
  class_path: Boston
  init_args:
    drop: null
