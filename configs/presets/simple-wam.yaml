# The full model for your own robots: the paper's recipe, with augmented images and quantile normalising.
# The cameras go side by side, at 224×224 each. Actions stay as recorded, since only you know whether they are targets.
prepare:
  augment: true
data:
  normalization: quantile
  validation_share: 0.05
