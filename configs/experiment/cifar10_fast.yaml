# @package _global_
# A short run of ResNet-18 on CIFAR-10. It validates once, at the end.
defaults:
  - override /recipe: small
  - override /model: resnet18
  - override /data: cifar10

data:
  batch_size: 512
  val_fraction: 0.02
optim:
  lr: 6.0e-3
  weight_decay: 0.1
  momentum: 0.8
  warmup: 0.05
loss:
  label_smoothing: 0.2
trainer:
  max_epochs: 18
  check_val_every_n_epoch: ${trainer.max_epochs}
