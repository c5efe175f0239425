name: sgd
lr: 0.05
momentum: 0.9
nesterov: true
weight_decay: 1.0e-4
