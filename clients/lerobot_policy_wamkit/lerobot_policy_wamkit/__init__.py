"""Registers `--policy.type=wamkit` with LeRobot, which finds the other modules by their names."""

from lerobot_policy_wamkit.configuration_wamkit import WamkitConfig

__all__ = ["WamkitConfig"]
