"""Small Gymnasium environments and an encoder, to train on and to copy from."""
