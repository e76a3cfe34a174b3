# Simple-WAM on LIBERO, as in the paper.
prepare:
  tiles:
    - {camera: observation.images.image, height: 224, width: 224}
    - {camera: observation.images.wrist_image, height: 224, width: 224, left: 224}
data:
  protocol: paper
  normalization: minmax
  statistics: all
  zero_pad_actions: [0, 1, 2, 3, 4, 5]
model:
  round_times: true
train:
  global_batch: 128
  epochs: 10
