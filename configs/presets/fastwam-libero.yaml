# For `wam import`: the settings of the `libero_uncond_*` checkpoints of yuanty/fastwam.
# You must give model.action_shift yourself: it is 5 in the first release, and 1 in later ones.
extends: libero
prepare: {fps: 20}
model: {paradigm: latent, video_shift: 5}
