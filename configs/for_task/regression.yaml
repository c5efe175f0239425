# @package _global_
# A crop, a flip, a turn or a change of colour could each change the number.
data:
  fit: squash
  augment: basic
  flip: false
loss:
  label_smoothing: 0.0
