# Distilling a `tiny` model with `wam distill`, on a CPU.
extends: distill
data:
  workers: 0
train:
  steps: 1000
  global_batch: 8
  precision: fp32
  lr: 1e-3
  objective_args:
    decay: 0.9 # The usual 0.995 needs a run that is ten times as long.
    anchor_weight: 10 # In so short a run, the student learns more from the teacher's result than from its own average.
  activation_checkpointing: false
  compile: false
parallel:
  zero: 1
  bucket: 2_000_000
checkpoint:
  every: 400
