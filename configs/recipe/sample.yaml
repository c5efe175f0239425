# @package _global_
# The built-in sample: a few minutes on a CPU, which is too short for augmentation to pay.
data:
  image_size: ${tuning.small_size}
  augment: none
optim:
  lr: ${tuning.lr}
trainer:
  max_epochs: ${tuning.sample_epochs}
sizing:
  small_side: 0  # a small stem takes 16 times the arithmetic
