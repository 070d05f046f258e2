"""Single Gymnasium environments, of which there can be copies."""
