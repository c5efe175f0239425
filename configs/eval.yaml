ckpt: null              # a run folder or a checkpoint
model: null             # with weights, in place of ckpt
weights: null           # pretrained, hf:owner/name or a file
frozen_bn: false
trust: false # import the model that the checkpoint names by its import path

classes: null # a list or a file, in place of the weights' own names
preprocessing: # null takes the weights' own
  size: null
  resize: null
  interpolation: null
  antialias: null
  mean: null
  std: null
  bgr: null
  fit: null
  bit_depth: null
  alpha: null

split: val              # val, test or train
whole: null             # score an undivided folder or file whole; by default, unless it was trained on
out: null               # by default runs/eval-<model>-<date>-<time>
precision: auto
kernels: ${oc.env:ZOO_KERNELS,auto}

# null takes the value of the training run, or else the default of data/images.yaml or data/text.yaml.
data:
  root: null
  dataset: null
  layout: null
  label_pattern: null
  labels: null
  file_column: null
  text_column: null
  label_column: null
  split_column: null
  train_split: null
  val_split: null
  test_split: null
  group_column: null
  group_pattern: null
  first_label: null
  tokens: null
  encoding: null
  image_size: null
  fit: null
  bit_depth: null
  alpha: null
  batch_size: null
  workers: null
  decoder: null
  strict: null
  max_skipped: null

trainer:
  accelerator: auto
  devices: null
  num_nodes: null
  strategy: auto
