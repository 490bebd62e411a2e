"""What the model needs to be trained by a Trainer, saved and used."""
