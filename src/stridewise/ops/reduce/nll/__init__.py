"""The negative log-likelihood over the class axis of a map, as in a segmentation loss."""
