# @package _global_
# Smoothing would drown a rare tag's probability.
loss:
  label_smoothing: 0.0
