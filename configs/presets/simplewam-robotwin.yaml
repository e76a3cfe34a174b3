# For `wam import`: the settings of the `robotwin_joint_*` checkpoints of rpzhou/Simple-WAM.
extends: robotwin
prepare: {fps: 50}
model: {paradigm: simple, video_shift: 5, action_shift: 5}
