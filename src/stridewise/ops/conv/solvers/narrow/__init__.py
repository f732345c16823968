"""The narrow solver: strips of matrix products, for narrow groups and for few source channels.

Several groups share a tile, as a pack with a block-diagonal filter. A pack's channels under every
tap across are its terms, and fill the product's depth together.
"""
