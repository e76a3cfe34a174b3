# Whether several action draws pay for their time. Give it `sample` as its data.
# The numbers of steps give each number of draws about the same two training times on a CPU.
title: Action draws against training time, on the bundled sample
config: tiny
settings:
  model: {width: 128} # The numbers of steps were chosen at this width.
  train: {global_batch: 8, lr: 2e-3, beta1: 0.9}
  parallel: {zero: 0}
  validation: {every: 0}
paradigms: [simple]
splits:
  1-short: {train: {action_draws: 1, steps: 600}}
  4-short: {train: {action_draws: 4, steps: 400}}
  8-short: {train: {action_draws: 8, steps: 280}}
  1-long: {train: {action_draws: 1, steps: 1800}}
  4-long: {train: {action_draws: 4, steps: 1200}}
  8-long: {train: {action_draws: 8, steps: 840}}
eval: {benchmark: metaworld, trials: 20, max_steps: 200}
columns:
  1-short: 1-short
  4-short: 4-short
  8-short: 8-short
  1-long: 1-long
  4-long: 4-long
  8-long: 8-long
