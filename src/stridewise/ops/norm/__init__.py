"""Batch, group, instance, layer and RMS norm: one formula over different dimensions."""
