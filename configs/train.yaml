# Later entries win. zoo/cli/keys/train.py gives each key's type and range.
defaults:
  - _self_
  - trainer: default
  - data: images
  - model: null
  - recipe: auto
  - for_task: null  # the defaults in which a task differs, which the command picks
  - saved: null  # the config of a run that is resumed or repeated
  - optim: null
  - loss: null
  - logger: null
  - callbacks: null
  - experiment: null

task: classification
weights: null           # pretrained, hf:owner/name, a file or a run folder
frozen_bn: false
freeze: null            # a stage to freeze up to, or backbone for all but the heads
trust: false            # let a checkpoint import and call the code that it names
classes: null           # the names of the outputs by index: a list, or a .txt or .json file

preprocessing:          # by default that of the weights
  size: null
  resize: null
  fit: null             # crop, or for the whole picture squash or pad
  interpolation: null
  antialias: null
  mean: null
  std: null
  bgr: null
  bit_depth: null
  alpha: null

precision: auto         # auto, bf16, fp16 or fp32
kernels: ${oc.env:ZOO_KERNELS,auto}  # auto, cuda or reference
cuda_graph: true
compile: false

seed: 0
out: null               # by default runs/<model>-<date>-<time>
resume: null
checkpoint_minutes: 10  # last.ckpt is written this often, and after each validation
monitor: null           # picks best.ckpt; by default the task's main metric
early_stopping: null    # stop after this many validations with no new best

logger: {}              # csv, wandb, mlflow or a _target_, beside TensorBoard
callbacks: {}           # NAME: {_target_: ...} for each

optim:
  name: adamw           # adamw, sgd or muon
  lr: 1.0e-3
  momentum: 0.9         # AdamW's first beta
  nesterov: false
  betas: null           # both of AdamW's; by default [momentum, 0.999]
  weight_decay: 0.05
  decay_all: false      # decay norms and biases too
  schedule: cosine      # cosine, linear, constant or step
  milestones: null      # step: the shares of the run at which the rate drops; by default each third
  gamma: null           # step: the factor of each drop; by default 0.1
  warmup: 0.1           # a share of the run
  backbone_lr_scale: 1.0

loss:
  label_smoothing: 0.0
  mixup: 0.0            # alpha; with cutmix too, each batch gets one of them
  cutmix: 0.0
  aux_weight: 0.3
  class_weights: null   # a list by class index, or balanced

average:
  mode: none            # none, ema or plateau
  decay: 0.999          # ema
  patience: 5           # plateau: validations to look back over
  latest: 1.0           # plateau: the share of the run at which it starts regardless
  every: 1              # steps between updates

# How the keys that are left null come to suit the training pictures.
sizing:
  rows: []              # epochs and batch_size, from the last row whose min_pictures and max_side fit
  small_side: 64        # pictures up to this side keep their size, and get model.stem=small
  strong_epochs: null   # a run of this many epochs gets data.augment=strong

# What the recipes need to know of a model. Its file changes those that differ.
tuning:
  optimizer: adamw      # from scratch, on data of one's own
  lr: 1.0e-3
  muon_lr: 3.0e-3
  finetune_lr: 1.0e-3
  finetune_backbone: null  # its share of that rate; by default to suit the weights' size
  photo_size: null
  small_size: 32
  sample_epochs: 4
  aux_heads: true
