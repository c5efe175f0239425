ckpt: null
model: null
weights: null
frozen_bn: false

input: null # a file, a folder or a glob
out: null # a folder for predictions.csv, or a .csv file
top_k: 5

precision: auto
kernels: ${oc.env:ZOO_KERNELS,auto}
data:
  batch_size: 64
  workers: null
  strict: false
  max_skipped: 0.05
trainer:
  accelerator: auto
