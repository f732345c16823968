"""Copies, arithmetic and activations on operands that are not dense and laid out alike."""
