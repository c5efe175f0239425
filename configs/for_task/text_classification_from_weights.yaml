# @package _global_
# From a language model or another classifier, whose weights give the sizes.
model:
  embedding_size: null
  hidden_size: null
  num_layers: null
  window: null
  pooling: null
  tied: null
  max_tokens: 1024
  word_dropout: 0.1
  input_dropout: 0.3
  hidden_dropout: 0.2
  weight_dropout: 0.1
  output_dropout: 0.2
  activation_penalty: null
  slowness_penalty: null

optim:
  lr: 2.0e-3
  backbone_lr_scale: 0.5  # from each layer to the one below
  weight_decay: 0.1
  warmup: 0.1

trainer:
  max_epochs: 4
