# The full model for a DROID Franka, with the two cameras and the joint velocities of openpi's DROID program.
extends: simple-wam
prepare:
  tiles:
    - {camera: observation.images.exterior_image_1_left, height: 128, width: 224}
    - {camera: observation.images.wrist_image_left, height: 128, width: 224, top: 128}
  resize_first: [126, 224] # The program shrinks its frames to this size, so training sees them as sharp as serving does.
  # LeRobot's DROID also has a column `action`, of the same size and names, but that one holds joint positions.
  action: [action.joint_velocity, action.gripper_position]
  action_names: [velocity_0, velocity_1, velocity_2, velocity_3, velocity_4, velocity_5, velocity_6, gripper]
  state: [observation.state.joint_position, observation.state.gripper_position]
  state_names: [joint_0, joint_1, joint_2, joint_3, joint_4, joint_5, joint_6, gripper]
data:
  trim_idle: true # A policy that has learnt the operator's pause before a demo may never start.
  zero_pad_actions: [0, 1, 2, 3, 4, 5, 6]
