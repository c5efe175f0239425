# @package _global_
data:
  fit: squash           # a crop could cut a tag's evidence off
loss:
  label_smoothing: 0.0  # it would drown a rare tag's probability
tuning:
  finetune_backbone: 0.1
