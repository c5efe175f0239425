# @package _global_
# From scratch on Fashion-MNIST or CIFAR.
data:
  image_size: ${tuning.small_size}
optim:
  lr: ${tuning.lr}
loss:
  label_smoothing: 0.1
trainer:
  max_epochs: 25
