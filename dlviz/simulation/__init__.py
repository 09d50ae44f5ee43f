"""Replays an epoch's costs on a simulated clock."""
