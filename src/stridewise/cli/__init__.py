"""The `stridewise` command. Each module imports PyTorch only once its command runs."""
