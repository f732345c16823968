"""The narrow solver: GEMMs over strips, for narrow groups and for few source channels.

Several groups share a tile, as a pack with a block-diagonal filter. One tap has too few channels to
fill K, so K runs over the pack's channels under every tap across the strip. These (tap, channel)
pairs are the pack's terms.
"""
