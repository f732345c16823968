"""What the depthwise, narrow and head solvers share.

Each lane of a tile owns a strip: several neighbouring results along one axis. It loads the source
rows under the strip once, and uses each for every tap that lands on it. The other two axes lie
across the strip, and their taps are looped over.
"""
