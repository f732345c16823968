"""Device code that several families use, each piece beside the host code that describes it."""
