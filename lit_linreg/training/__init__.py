"""What the model's Lightning hooks call while a Trainer fits, scores or saves it.

Start with `run.py`, which follows one fit from hook to hook. `prepare_fit.py` turns the Trainer's
data into a `Problem`, `whitening.py` chooses the coordinates in which SGD moves, `layer.py` creates
the layer, and `sgd/` sets the learning rate, reduces the batches' noise, and decides when to stop.
"""
