# @package _global_
loss:
  label_smoothing: 0.0
