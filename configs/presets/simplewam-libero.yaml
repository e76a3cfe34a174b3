# For `wam import`: the settings of the `libero_joint_*` checkpoints of rpzhou/Simple-WAM.
extends: libero
prepare: {fps: 20}
model: {paradigm: simple, video_shift: 5, action_shift: 5}
