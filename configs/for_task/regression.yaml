# @package _global_
# A crop, a turn or a change of colour could each change the number.
data:
  fit: squash
  augment: basic
loss:
  label_smoothing: 0.0
tuning:
  finetune_backbone: 0.5  # features that were learned for classes have further to go
