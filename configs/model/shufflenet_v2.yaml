# @package _global_
model:
  name: shufflenet_v2
  width: null  # 0.5, 1.0, 1.5 or 2.0; by default the weights', else 1.0
tuning:
  lr: 3.0e-3
  sample_epochs: 6
