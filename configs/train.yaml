# Later entries win. The command picks the recipe that suits the data and the weights.
defaults:
  - _self_
  - trainer: default
  - data: images
  - model: null
  - recipe: null
  - optim: null
  - experiment: null

task: classification
weights: null           # pretrained, hf:owner/name, a file or a run folder
frozen_bn: false
freeze: null            # a stage to freeze up to, or backbone for all but the heads

precision: auto         # auto, bf16, fp16 or fp32
kernels: ${oc.env:ZOO_KERNELS,auto}  # auto, cuda or reference
cuda_graph: true
compile: false

seed: 0
out: null               # by default runs/<model>-<date>-<time>
resume: null
checkpoint_minutes: 10  # last.ckpt is written this often, and after each validation
early_stopping: null    # stop after this many validations with no new best

optim:
  name: adamw           # adamw or sgd
  lr: 1.0e-3
  momentum: 0.9         # AdamW's first beta
  nesterov: false
  weight_decay: 0.05
  decay_all: false      # decay norms and biases too
  schedule: cosine      # cosine, linear or constant
  warmup: 0.1           # a share of the run
  backbone_lr_scale: 1.0

loss:
  label_smoothing: 0.0
  mixup: 0.0            # alpha; with cutmix too, each batch gets one of them
  cutmix: 0.0
  aux_weight: 0.3

average:
  mode: none            # none, ema or plateau
  decay: 0.999          # ema
  patience: 5           # plateau: validations to look back over
  latest: 1.0           # plateau: the share of the run at which it starts regardless
  every: 1              # steps between updates

# What the recipes need to know of a model. Its file changes those that differ.
tuning:
  lr: 1.0e-3
  finetune_lr: 1.0e-3
  photo_size: null
  small_size: 32
  sample_epochs: 4
  aux_heads: true
