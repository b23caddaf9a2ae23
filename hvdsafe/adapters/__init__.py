"""Everything that knows Horovod, TensorFlow, Keras, PyTorch or RETURNN. Nothing here imports one unasked."""
