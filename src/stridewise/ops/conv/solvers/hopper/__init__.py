"""The Hopper solver: persistent Gluon kernels fed by TMA, for dense channels-last operands."""
