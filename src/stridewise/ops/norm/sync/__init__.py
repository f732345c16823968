"""The four passes over the activation that `SyncBatchNorm` makes between its collectives."""
