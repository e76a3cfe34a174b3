# The full model for a real ALOHA, with its three cameras.
# The paper does not publish its ALOHA recipe. This one has RoboTwin's cameras, sizes and normalising, with LIBERO's
# batch and epochs, which suit a smaller dataset.
extends: robotwin
prepare: {resize_first: null}
model: {round_times: false}
data: {protocol: default, task_block: null, statistics: training, validation_share: 0.05}
train: {global_batch: 128, epochs: 10}
