"""What the PyTorch and Keras readers share: arrays that add layers to a graph as they are used."""
