strategy: ddp
ranks: 2
hp:
  epochs: 2
  global_batch_size: 128
  lr: 2e-3
  clip_norm: 5
