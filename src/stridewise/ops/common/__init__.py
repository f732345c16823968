"""What several families use: device code, the host code that describes it, and a cost model."""
