# @package _global_
# A crop, a turn or a change of colour could each change the number.
data:
  fit: squash
  augment: basic
loss:
  label_smoothing: 0.0
