# @package _global_
data:
  fit: squash           # a crop could cut a tag's evidence off
loss:
  label_smoothing: 0.0  # it would drown a rare tag's probability
sizing:
  strong_epochs: 30     # also from weights, where classes get it sooner
tuning:
  finetune_backbone: 0.1
