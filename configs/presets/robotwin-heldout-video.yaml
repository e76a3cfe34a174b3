# RoboTwin 2.0 with ten of its tasks as video without actions, as in the paper.
extends: robotwin-heldout
data:
  held_out: []
  video_only: [1, 2, 8, 10, 26, 28, 30, 38, 39, 44]
train: {steps: 10000}
