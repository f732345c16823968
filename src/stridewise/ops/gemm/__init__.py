"""Matrix products: the vendors' libraries."""
