"""The usual loss, plus a penalty on jerky actions."""

from wamkit import FlowLoss


class SmoothLoss(FlowLoss):
    def __init__(self, architecture, weight: float = 0.1):
        super().__init__(architecture)
        self.weight = weight

    def losses(self, batch, output):
        losses = super().losses(batch, output)
        if not batch.actions.numel():  # A run on video alone has no actions.
            return losses
        # [samples, noise draws, steps, action values] → [samples, steps - 1]
        change = output.predicted_actions.diff(dim=2).square().mean((1, 3))
        smooth = self.masked_mean(change, batch.action_mask[:, 1:])
        return losses | {"smooth": smooth, "total": losses["total"] + self.weight * smooth}
