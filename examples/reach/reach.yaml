extends: tiny
prepare: {tile_height: 32, tile_width: 32, prompt: "{task}"}
model: {layers: 2, width: 128}  # Enough to act, though too narrow to imagine.
train: {objective: smooth, objective_args: {weight: 0.05}, steps: 200}
