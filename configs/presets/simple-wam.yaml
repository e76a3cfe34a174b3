# The full model with the paper's recipe, for any robot. The cameras go side by side, at 224×224 each.
data:
  validation_share: 0.05
