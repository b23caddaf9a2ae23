"""What must hold on one real GPU: `python -m pytest tests/gpu -s`. It needs a CUDA build of PyTorch.

Where there is no GPU, the same tests run on the simulator. Every kernel here ends by itself within a minute.
"""
