title: Teaching a skill from video
config: tiny
settings:
  prepare: {tile_height: 64, tile_width: 64, text_len: 4, horizon: 8, stride: 2}
  data: {validation_share: 0, normalization: meanstd}
  train: {steps: 1200, global_batch: 32, lr: 2e-3, beta1: 0.9, action_draws: 4}
  validation: {every: 0, windows: 32}
  checkpoint: {every: 1000, keep: 1}
video_stage: {train.steps: 2000}
paradigms: [simple]
splits: {all: {}}
eval: {benchmark: places, workers: 1}
columns:
  with-actions: {all: {groups: with-actions, trials: 1}}
  video-only: {all: {groups: video-only, trials: 2}}
