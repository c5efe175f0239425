# Lightning's arguments. docs/training.md lists those that `+trainer.name=value` can add.
accelerator: auto
devices: null           # one, or as many as torchrun or srun started
num_nodes: null
strategy: auto          # auto or ddp
sync_batchnorm: false

max_epochs: 30
max_steps: -1
max_time: null          # DD:HH:MM:SS
accumulate_grad_batches: 1
gradient_clip_val: null

check_val_every_n_epoch: 1
val_check_interval: null
limit_train_batches: null
limit_val_batches: null

deterministic: false
log_every_n_steps: null  # by default, to suit the run's length
enable_progress_bar: true
