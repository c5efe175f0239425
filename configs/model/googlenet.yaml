# @package _global_
model:
  name: googlenet
  aux_logits: ${tuning.aux_heads}
  transform_input: null  # as the weights need
