ckpt: null
model: null
weights: null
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

input: null # a file, a folder or a glob
out: null # a folder for predictions.csv, or a .csv file
top_k: 5
probabilities: false # a column for each class or tag
threshold: null # for tags or two classes: a number, or tuned; by default tuned for tags
tta: none # flip: average each picture with its mirror image
embeddings: false # also write embeddings.npy

precision: auto
kernels: ${oc.env:ZOO_KERNELS,auto}
data: # null takes the default of data/images.yaml
  batch_size: null
  text_column: null
  encoding: null
  workers: null
  decoder: null
  fit: null # these three override the weights' preprocessing
  bit_depth: null
  alpha: null
  strict: null
  max_skipped: null
trainer:
  accelerator: auto
