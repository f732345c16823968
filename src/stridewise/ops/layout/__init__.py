"""Moving tensors between layouts."""
