# A model of about two million parameters, for trying wamkit. It needs no download and no GPU.
prepare:
  encoders: tiny
  tile_height: 128
  tile_width: 128
  prompt: "{task}"
  text_len: 32
data:
  validation_share: 0.1
  workers: 0
model:
  init: null
  layers: 3
  heads: 4
  head_dim: 32
  width: 256 # A video token has 192 values, and a narrower model cannot imagine.
  ffn: 256
  action_width: 64
  action_ffn: 128
  freq_dim: 64
train:
  steps: 2400
  global_batch: 16
  max_micro_batch: 32
  precision: fp32
  lr: 3e-3
  beta1: 0.8
  compile: false
parallel:
  zero: 1
  bucket: 2_000_000
checkpoint:
  every: 400
validation:
  every: 1200
  windows: 1024
