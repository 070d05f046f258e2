"""The callbacks that `fit` adds to the user's Trainer."""
