# Distilling the full model with `wam distill`, planned for one 40 GB GPU. The teacher gives the sizes and statistics.
model:
  freeze_video: true
  action_steps: 1
train:
  objective: distill
  steps: 30_000
  global_batch: 64
  max_micro_batch: 8
  action_draws: 4
  lr: 2e-5
  weight_decay: 0
  activation_checkpointing: true
parallel:
  bucket: 50_000_000
