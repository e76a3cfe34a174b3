# The paper's comparison with the tiny model, small enough for a CPU.
title: The three paradigms in Meta-World, with the tiny model
config: tiny
record:
  tasks: [drawer-open, button-press, window-open, door-open, faucet-open, window-close]
  demos: 25
settings:
  data: {validation_share: 0, statistics: all}
  train: {steps: 1800, global_batch: 8, lr: 2e-3, beta1: 0.9}
  parallel: {zero: 0}
  checkpoint: {keep: 1}
  validation: {every: 0, windows: 64}
video_stage:
  train: {steps: 3600, global_batch: 16}
  # As with Wan2.2, no model has seen the held-out tasks before its own training.
  data.held_out: [open the faucet, close the window]
seeds: [0, 1]
splits:
  full:
  5-shot: {data.demos_per_task: 5}
  held-out: {data.held_out: [open the faucet, close the window]}
  held-out-video: {data.video_only: [open the faucet, close the window]}
eval:
  benchmark: metaworld
  tasks: [drawer-open, button-press, window-open, door-open, faucet-open, window-close]
  trials: 10
  max_steps: 200 # The experts need 60 to 90.
  workers: 1 # `--parallel` fills the cores, and each further worker would start a simulator of its own.
columns:
  in-distribution: full
  perturbed:
    full: {groups: [camera, light, background, noise, robot, language], trials: 2}
  5-shot: 5-shot
  held-out:
    held-out: {tasks: [faucet-open, window-close]}
  held-out-video:
    held-out-video: {tasks: [faucet-open, window-close]}
ablations:
  columns: [in-distribution, perturbed]
  video_steps: [1, 2, 3, 5, 10]
  p: [0, 0.25, 0.5, 0.75, 1]
  future: [zeros, queries]
