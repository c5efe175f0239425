# @package _global_
model:
  name: googlenet_v2
tuning:
  sample_epochs: 3
