"""The depthwise solver: strips of multiply-adds in registers, for groups of one channel."""
