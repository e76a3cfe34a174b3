# The full model for a real ALOHA, with its three cameras.
# The paper does not publish its ALOHA recipe. This one has RoboTwin's cameras, sizes and normalising, with LIBERO's
# batch and epochs, which suit a smaller dataset. Its actions stay absolute, like those of the RoboTwin model that it
# usually starts from.
extends: robotwin
prepare: {resize_first: null, augment: true}
model: {round_times: false}
data: {protocol: default, task_block: null, statistics: training, validation_share: 0.05}
train: {global_batch: 128, epochs: 10}
